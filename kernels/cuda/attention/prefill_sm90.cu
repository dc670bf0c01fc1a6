/* Prefill attention with wgmma. */
#include "kernels/cuda/attention/prefill.cuh"
#include "kernels/cuda/attention/prefill_wgmma.cuh"

int launch_prefill_tiles_sm90(const ls_attention_args &args, const ls_launch_config *how, int first, int count) {
    return launch_prefill_tiles<prefill_wgmma>(args, how, first, count);
}
