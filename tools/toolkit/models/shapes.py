"""The model shapes that the generator knows, and the metadata that tells llama.cpp of each."""

from __future__ import annotations

from dataclasses import dataclass

from toolkit.models.layout import Value

CONVOLUTION_WIDTH = 4
RWKV_RANK = 32
METIS_PASSES, METIS_SIZE = 2, 32  # the size of its memory, its routes and its adapters
STREAMS = 4  # of the residual, in a model with hyper-connections
# The layers after which a pattern repeats. Those of the windows are llama.cpp's own.
PERIODS = {"gemma3": 6, "gpt-oss": 2, "granitehybrid": 2, "minimax-01": 2, "metis16": 2 * METIS_PASSES}

Keys = dict[str, Value]

FIXED_KEYS: dict[str, Keys] = {
    "bert": {"attention.causal": False, "pooling_type": 1},  # the mean
    "arwkv7": {
        "wkv.head_size": 64,
        "token_shift_count": 1,
        **{
            f"attention.{name}_lora_rank": RWKV_RANK
            for name in ("decay", "iclr", "gate", "value_residual_mix")
        },
    },
    "granitehybrid": {"logit_scale": 1.0},
    "metis16": {
        "metis.pass_count": METIS_PASSES,
        "metis.continuation_logit_limit": 4.0,
        **dict.fromkeys(
            ("metis.memory_length", "metis.route_length", "attention.pass_lora_rank"), METIS_SIZE
        ),
        **dict.fromkeys(("moe_latent_size", "expert_shared_feed_forward_length"), 128),
        "hyper_connection.count": STREAMS,
        "ssm.norm_epsilon": 1e-5,
    },
    "minimax-01": {"full_attention_interval": PERIODS["minimax-01"], "residual_scale": 1.0},
    "minimax-m3": {"expert_shared_count": 1, "expert_gating_func": 2, "rope.dimension_count": 64},
}


@dataclass(frozen=True)
class Gemma4:
    """The shape's own KV heads and head size are those of the sliding layers."""

    global_kv_heads: int
    period: int = 6  # the last layer of each period is global
    shared_kv_layers: int = 0  # the last layers, which read the caches of earlier ones
    input_per_layer: int = 0
    global_head_size: int = 512

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.period != 0

    def sharing_layers(self, layers: int) -> int:
        """In a cut, one period is kept to share from. llama.cpp wants it to end with a global layer."""
        owning = max(layers - self.shared_kv_layers, 1)
        return max(layers - (owning + -owning % self.period), 0)

    def keys(self, shape: Shape) -> Keys:
        pattern = [self.slides(layer) for layer in range(shape.layers)]
        keys: Keys = {
            "attention.sliding_window_pattern": pattern,
            "attention.head_count_kv": [
                shape.kv_heads if slides else self.global_kv_heads for slides in pattern
            ],
            "attention.shared_kv_layers": self.sharing_layers(shape.layers),
            "embedding_length_per_layer_input": self.input_per_layer,
            "final_logit_softcapping": 30.0,
            "rope.freq_base": 1e6,
            "rope.freq_base_swa": 1e4,
        }
        for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys[name], keys[f"{name}_swa"] = self.global_head_size, shape.head_size
        return keys


@dataclass(frozen=True)
class Recurrence:
    """Mamba-2's state, or a gated delta net's, whose key heads are the groups."""

    heads: int
    head_size: int
    groups: int
    attention_period: int = 0  # in a hybrid, the last layer of each period has attention instead
    size: int = 128

    @property
    def inner(self) -> int:
        return self.heads * self.head_size

    @property
    def channels(self) -> int:
        return self.inner + 2 * self.groups * self.size

    def keys(self, shape: Shape) -> Keys:
        keys: Keys = {
            "ssm.conv_kernel": CONVOLUTION_WIDTH,
            "ssm.inner_size": self.inner,
            "ssm.state_size": self.size,
            "ssm.time_step_rank": self.heads,
            "ssm.group_count": self.groups,
        }
        if self.attention_period:
            keys["full_attention_interval"] = self.attention_period
            keys["nextn_predict_layers"] = shape.mtp_layers
            keys["rope.dimension_count"] = 64
            keys["rope.dimension_sections"] = [11, 11, 10, 0]
        return keys


@dataclass(frozen=True)
class Latent:
    """DeepSeek's attention and experts. The shape's head size is that of values and of unrotated keys."""

    dense_ffn: int  # of the first layer
    shared_experts: int
    query_rank: int = 0
    expert_groups: int = 0  # if given, routing is DeepSeek-V3's: sigmoid, a bias, and half of the groups
    rank: int = 512
    rotated: int = 64

    def keys(self, shape: Shape) -> Keys:
        keys: Keys = {
            "feed_forward_length": self.dense_ffn,
            "leading_dense_block_count": 1,
            "expert_shared_count": self.shared_experts,
            "attention.q_lora_rank": self.query_rank,
            "attention.kv_lora_rank": self.rank,
            "attention.key_length": self.rank + self.rotated,
            "attention.value_length": self.rank,
            "attention.key_length_mla": shape.head_size + self.rotated,
            "attention.value_length_mla": shape.head_size,
            "rope.dimension_count": self.rotated,
            "rope.scaling.yarn_log_multiplier": 0.1,
        }
        if self.expert_groups:
            keys["expert_group_count"] = self.expert_groups
            keys["expert_group_used_count"] = self.expert_groups // 2
            keys["expert_gating_func"] = 2
            keys["expert_weights_norm"] = True
            keys["expert_weights_scale"] = 2.5
        return keys


@dataclass(frozen=True)
class Indexer:
    """Sparse attention. A key's score is a sum of rectified heads, so with two a quarter tie at zero."""

    top_k: int
    block: int = 0  # if given, the top-k is of blocks of this many keys
    heads: int = 2
    head_size: int = 128

    def keys(self, shape: Shape) -> Keys:
        keys: Keys = {"head_count": self.heads, "key_length": self.head_size, "top_k": self.top_k}
        if self.block:
            keys.update(block_size=self.block, local_blocks=1)
        return {f"attention.indexer.{key}": value for key, value in keys.items()}


@dataclass(frozen=True)
class Compression:
    """DeepSeek 4: hyper-connections, and beside the window a cache with one key for each block of tokens."""

    ratios: tuple[int, ...]  # the tokens in a block, for the layers in turn; with 0 there is only the window
    rank: int = 64  # of the queries, and of each group of the output
    output_groups: int = 2

    def ratio(self, layer: int) -> int:
        return self.ratios[layer % len(self.ratios)]

    def keys(self, shape: Shape) -> Keys:
        ratios = [self.ratio(layer) for layer in range(shape.layers)]
        keys: Keys = {
            "attention.compress_ratios": ratios,
            "attention.compress_rope_freq_base": 1.6e5,
            "attention.q_lora_rank": self.rank,
            "attention.output_lora_rank": self.rank,
            "attention.output_group_count": self.output_groups,
            "rope.dimension_count": 64,
            "hyper_connection.count": STREAMS,
            "hyper_connection.sinkhorn_iterations": 20,
            "hyper_connection.epsilon": 1e-6,
            "hash_layer_count": 0,
            "expert_shared_count": 1,
            "expert_gating_func": 4,  # the root of softplus
            "expert_weights_norm": True,
            "expert_weights_scale": 1.5,
            "swiglu_clamp_exp": 2.0,  # low enough to be reached
        }
        if shape.architecture == "deepseek41":  # which can share these between layers
            owners = [layer for layer, ratio in enumerate(ratios) if ratio]
            keys["attention.kv_source_layers"] = keys["attention.indexer.source_layers"] = owners
        return keys


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    window: int = 0
    experts: int = 0
    experts_used: int = 0
    context: int = 131072
    rope_base: float = 500000.0
    yarn: int = 0  # the factor by which the context is stretched
    longrope: int = 0  # likewise, with other RoPE factors for contexts longer than the original
    mtp_layers: int = 0  # behind the others
    # With an MTP head, each layer adds this little to the embedding, which the head passes on. The head then
    # guesses some of the model's tokens, and misses others. More layers and more tokens need less.
    layer_gain: float = 0.5
    revision: int = 2  # raised when the weights change, so that earlier files are not taken for current
    gemma4: Gemma4 | None = None
    recurrence: Recurrence | None = None
    latent: Latent | None = None
    indexer: Indexer | None = None
    compression: Compression | None = None
    needs_newest_host: bool = False  # llama-cpp-python 0.3.38 loads every shape, and build 9222 the others
    varies: bool = False  # llama.cpp's graph for it depends on the batch or the cache, so it fails the probe

    @property
    def period(self) -> int:
        """The fewest layers that hold each kind of cache that llama.cpp makes for the model."""
        if self.gemma4:
            return self.gemma4.period
        if self.compression:
            return len(self.compression.ratios)
        if self.recurrence and self.recurrence.attention_period:
            return self.recurrence.attention_period
        return PERIODS.get(self.architecture, 1)

    def metadata(self, epsilon: float) -> Keys:
        keys: Keys = {
            "block_count": self.layers + self.mtp_layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn,
            "vocab_size": self.vocabulary,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": epsilon,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.rope_base,
        }
        if self.window:
            keys["attention.sliding_window"] = self.window
        if self.experts:
            keys["expert_count"] = self.experts
            keys["expert_used_count"] = self.experts_used
            keys["expert_feed_forward_length"] = self.ffn
        if self.yarn:
            keys["rope.scaling.type"] = "yarn"
            keys["rope.scaling.factor"] = float(self.yarn)
            keys["rope.scaling.original_context_length"] = self.context // self.yarn
        if self.longrope:  # as in Phi-3's files, which name no type of scaling
            keys["rope.scaling.original_context_length"] = self.context // self.longrope
            keys["rope.scaling.attn_factor"] = 1.08
        if self.architecture == "bert":
            keys["attention.layer_norm_epsilon"] = keys.pop("attention.layer_norm_rms_epsilon")
        if self.architecture in ("granitehybrid", "metis16"):  # every second layer is Mamba-2
            keys["attention.head_count_kv"] = [
                0 if layer % 2 else self.kv_heads for layer in range(self.layers)
            ]
        keys.update(FIXED_KEYS.get(self.architecture, {}))
        for detail in (self.gemma4, self.recurrence, self.latent, self.indexer, self.compression):
            keys.update(detail.keys(self) if detail else {})
        prefixed = {f"{self.architecture}.{key}": value for key, value in keys.items()}
        if self.architecture == "bert":
            prefixed["tokenizer.ggml.token_type_count"] = 2
        return {"general.architecture": self.architecture, **prefixed}


# The numbers are layers, width, FFN, heads, KV heads, head size and vocabulary.
# fmt: off
SHAPES = {
    "8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256),
    "12b": Shape("gemma3", 48, 3840, 15360, 16, 8, 256, 262144, window=1024),
    "30b": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, experts=128, experts_used=8),
    "gemma4-12b": Shape("gemma4", 48, 3840, 15360, 16, 8, 256, 262144, window=1024, gemma4=Gemma4(1)),
    "gemma4-31b": Shape("gemma4", 60, 5376, 21504, 32, 16, 256, 262144, window=1024, gemma4=Gemma4(4)),
    "gemma4-e4b": Shape("gemma4", 42, 2560, 10240, 8, 2, 256, 262144, window=512,
                        gemma4=Gemma4(2, shared_kv_layers=18, input_per_layer=256)),
    "bonsai-27b": Shape("qwen35", 64, 5120, 17408, 24, 4, 256, 248320, context=262144, rope_base=1e7,
                        mtp_layers=1, layer_gain=0.04, revision=3,
                        recurrence=Recurrence(48, 128, 16, attention_period=4)),
    "mamba2-3b": Shape("mamba2", 64, 2560, 0, 80, 0, 64, 50288, recurrence=Recurrence(80, 64, 1)),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, window=128,
                         experts=32, experts_used=4, rope_base=1.5e5, yarn=32),
    "deepseek-16b": Shape("deepseek2", 27, 2048, 1408, 16, 1, 128, 102400, experts=64, experts_used=6,
                          context=163840, rope_base=1e4, yarn=40, latent=Latent(10944, 2)),
    "tiny-8b": Shape("llama", 2, 512, 768, 4, 1, 128, 1024),
    "tiny-1b": Shape("llama", 2, 256, 512, 4, 1, 64, 1024),
    "tiny-12b": Shape("gemma3", 6, 256, 512, 2, 1, 256, 1024, window=64),
    "tiny-30b": Shape("qwen3moe", 2, 256, 256, 4, 1, 128, 1024, experts=16, experts_used=4),
    "tiny-qwen2": Shape("qwen2", 2, 256, 512, 4, 2, 64, 1000),
    "tiny-qwen3": Shape("qwen3", 2, 256, 512, 4, 2, 128, 1000),
    "tiny-gemma4": Shape("gemma4", 2, 256, 256, 2, 2, 256, 512, window=32, gemma4=Gemma4(1, period=2)),
    "tiny-e4b": Shape("gemma4", 4, 256, 256, 1, 1, 256, 512, window=32,
                      gemma4=Gemma4(1, period=2, shared_kv_layers=2, input_per_layer=64)),
    "tiny-qwen35": Shape("qwen35", 2, 256, 256, 2, 1, 256, 512, mtp_layers=1,
                         recurrence=Recurrence(4, 128, 2, attention_period=2)),
    "tiny-mamba2": Shape("mamba2", 2, 256, 0, 8, 0, 64, 512, recurrence=Recurrence(8, 64, 2)),
    "tiny-granite-mamba": Shape("granitehybrid", 2, 128, 128, 2, 1, 64, 512, recurrence=Recurrence(4, 64, 1)),
    "tiny-gpt-oss": Shape("gpt-oss", 2, 160, 160, 8, 1, 64, 512, window=32,
                          experts=8, experts_used=4, rope_base=1.5e5, yarn=32),
    "tiny-deepseek": Shape("deepseek2", 2, 256, 128, 2, 1, 128, 512, experts=16, experts_used=3,
                           yarn=32, latent=Latent(256, 1, query_rank=128, expert_groups=4)),
    "tiny-longrope": Shape("phi3", 2, 256, 256, 4, 2, 64, 512, context=16384, rope_base=1e4, longrope=4),
    "tiny-mistral4": Shape("mistral4", 2, 256, 128, 2, 1, 64, 512, experts=8, experts_used=2,
                           yarn=16, latent=Latent(256, 1, query_rank=128, rank=256)),
    "tiny-deepseek32": Shape("deepseek32", 2, 256, 128, 2, 1, 128, 512, experts=8, experts_used=2, yarn=32,
                             latent=Latent(256, 1, query_rank=128, expert_groups=4), indexer=Indexer(8),
                             needs_newest_host=True),
    "tiny-deepseek4": Shape("deepseek4", 2, 128, 128, 2, 1, 512, 512, window=16, experts=4, experts_used=2,
                            yarn=16, indexer=Indexer(2), compression=Compression((4, 128)),
                            needs_newest_host=True),
    "tiny-deepseek41": Shape("deepseek41", 2, 128, 128, 2, 1, 512, 512, window=16, experts=4, experts_used=2,
                             yarn=16, indexer=Indexer(8), compression=Compression((2, 1)),
                             needs_newest_host=True),
    "tiny-minimax-01": Shape("minimax-01", 2, 128, 128, 2, 1, 64, 512, experts=4, experts_used=2,
                             needs_newest_host=True, varies=True),
    "tiny-minimax-m3": Shape("minimax-m3", 2, 128, 128, 4, 2, 128, 512, experts=4, experts_used=2,
                             indexer=Indexer(3, block=4), needs_newest_host=True, varies=True),
    "tiny-looped-mamba": Shape("metis16", 4, 128, 128, 2, 2, 64, 512, experts=8, experts_used=2,
                               recurrence=Recurrence(2, 64, 1), needs_newest_host=True),
    "tiny-arwkv7": Shape("arwkv7", 2, 128, 128, 2, 2, 64, 512, varies=True),
    "tiny-cogvlm": Shape("cogvlm", 2, 128, 128, 2, 2, 64, 512, varies=True),
    "tiny-bert": Shape("bert", 2, 128, 256, 4, 4, 32, 512, context=512),
}
# fmt: on


def tiny_decoders(newest_host: bool) -> list[str]:
    """The tiny shapes that pass the probe in the newest host, or in build 9222."""
    return [
        name
        for name, shape in SHAPES.items()
        if name.startswith("tiny-") and shape.architecture != "bert" and not shape.varies
        if newest_host or not shape.needs_newest_host
    ]


def file_name(model: str, quant: str, layers: int | None = None, vocabulary: int | None = None) -> str:
    cut = (f"-{layers}l" if layers else "") + (f"-{vocabulary}v" if vocabulary else "")
    return f"{model}{cut}-{quant}.gguf"
