/* The narrow kernel's warps that decode and sum, one for each piece. */
#ifndef LS_CUDA_GEMM_GEMV_CONSUMER_CUH
#define LS_CUDA_GEMM_GEMV_CONSUMER_CUH

#include "kernels/cuda/gemm/gemv_shared.cuh"

constexpr int STEP_PAIRS = LS_CHUNK / LS_STEP / 2;

/* One lane's activations, in two banks of 16 registers: one is loaded while the other is used. To wait for one of these
 * loads is to wait for all, so a bank's loads start just after the other's have landed. */
template <int GROUPS> struct activation_queue {
    static constexpr int BANK = STEP_PAIRS / GROUPS / 2;

    struct source {
        const char *pairs[2]; /* the even and the odd */
        int count;            /* of the cohort; 0 loads nothing */
    };

    source chunks[2] = {}; /* the chunk under way, and the next */
    uint4 pairs[2 * BANK][GROUPS] = {};

    METHOD void announce(const ls_matmul_args &args, const ticket &job, int first_place, int count, int chunk) {
        const int place = first_place + token_of_lane(0, lane_index());
        const char *operands = job.scratch + operands_at(args, chunk, place);
        chunks[0] = chunks[1];
        chunks[1] = {{operands + pair_at(place, 0, lane_index()), operands + pair_at(place, 1, lane_index())}, count};
    }

    METHOD void announce_following(const ls_matmul_args &args) {
        chunks[0] = chunks[1];
        for (const char *&pair : chunks[1].pairs) {
            pair += operands_at(args, LS_PIECES, 0);
        }
    }

    /* Brings what follows the next chunk's first bank to L1. */
    METHOD void touch_rest() const {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            if (narrow_loads::is_wanted(token_of_lane(group, lane_index()), chunks[1].count)) {
                touch_line(chunks[1].pairs[0] + group * GROUP_TOKENS * PLACE_BYTES +
                           pair_at(0, lane_index() % ROW_LANES * 2, 0));
            }
        }
    }

    /* For the bank that starts at pair `first`. The assembler must not know that `zero` is. */
    METHOD void await(int first, uint32_t zero) const {
        uint32_t any = 0;
#pragma unroll
        for (int i = 0; i < BANK * GROUPS; i++) {
            any |= pairs[first % (2 * BANK) + i / GROUPS][i % GROUPS].x;
        }
        end_schedule(any & zero);
    }

    /* The bank that starts at pair `first` of the chunk under way, counting on into the next. */
    METHOD void load(int first) {
#pragma unroll
        for (int j = first; j < first + BANK; j++) {
            const source &from = chunks[j / STEP_PAIRS];
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                load_if(narrow_loads::is_wanted(token_of_lane(group, lane_index()), from.count),
                        from.pairs[j % 2] + (group * GROUP_TOKENS * PLACE_BYTES + pair_at(0, j % STEP_PAIRS & ~1, 0)),
                        pairs[j % (2 * BANK)][group]);
            }
        }
    }
};

template <int TYPE, int GROUPS>
DEVICE void sum_chunk(decoder<TYPE> (&halves)[2], activation_queue<GROUPS> &queue, uint32_t zero,
                      float (&sums)[GROUPS][4]) {
    constexpr int BANK = activation_queue<GROUPS>::BANK;
    fetch_quarter(halves, 0);
    queue.load(BANK);
#pragma unroll
    for (int quarter = 0; quarter < QUARTERS; quarter++) {
        if (quarter && quarter * 2 % BANK == 0) {
            queue.await(quarter * 2, zero);
            queue.load(quarter * 2 + BANK);
        }
        uint32_t a[QUARTER_STEPS][4];
        decode_quarter(halves, quarter, a);
        if (quarter + 1 < QUARTERS) {
            fetch_quarter(halves, quarter + 1);
        }
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                const uint4 &pair = queue.pairs[(quarter * 2 + s / 2) % (2 * BANK)][group];
                mma<TYPE == LS_BF16>(sums[group], a[s], s % 2 ? pair.z : pair.x, s % 2 ? pair.w : pair.y);
            }
        }
    }
}

/* What lies past the end of a row meets zero activations, but it must not decode to NaN. */
static __device__ __noinline__ void clear_tail(uint32_t row, int first, int end) {
    for (int at = first + lane_index() % ROW_LANES; at < end; at += ROW_LANES) {
        *shared_pointer<char>(row + at) = 0;
    }
    publish_to_tensor_cores(); /* the copy engine writes here next */
    __syncwarp();
}

/* Its first round is a rehearsal, in which every row is a place that only this warp writes. */
template <int GROUPS> struct piece_summer {
    const ls_matmul_args &args;
    const ticket &job;
    const narrow_layout &layout;
    narrow_shared<GROUPS> &shared;
    uint32_t slots;
    int piece;
    int4 note; /* as a round_note begins */
    ring_cursor<MOST_SLOTS> ring{shared.rounds, args.memory.stages};
    ring_cursor<1> handover{shared.handover, 1};
    uint32_t slot = shared_address(shared.pieces[piece]);
    uint32_t early = 0;
    int real = opaque(0);
    int chunk = piece;
    activation_queue<GROUPS> queue = {};
    float sums[GROUPS][4] = {};
    static_assert(sizeof shared.pieces[0] >= 2 * LS_CHUNK, "it holds a chunk of any type");

    METHOD void await_round() {
        ring.await_filled();
        slot = slots + ring.slot * args.memory.stage_bytes;
        note = *reinterpret_cast<const int4 *>(&shared.notes[ring.slot]);
        early = *reinterpret_cast<const uint16_t *>(shared.notes[ring.slot].early[lane_index() / ROW_LANES]);
    }

    METHOD void begin_tile() {
        memset(sums, 0, sizeof sums);
        chunk = piece;
    }

    METHOD void hand_over() {
        handover.await_emptied();
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            shared.pieces[piece][group][lane_index()] = {sums[group][0], sums[group][1], sums[group][2],
                                                         sums[group][3]};
        }
        arrive_if(true, handover.filled());
        handover.advance();
    }

    /* `place` is where this lane's first row has its chunk in a slot. */
    template <int TYPE> METHOD void take_chunk(uint32_t place) {
        using format = chunk_format<TYPE>;
        chunk + LS_PIECES < layout.chunks ? queue.announce_following(args)
                                          : queue.announce(args, job, note.y, note.z, piece);
        uint32_t rows[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            rows[half] = slot + place + real * half * HALF_ROWS * ROUND_PITCH<TYPE> +
                         (format::IS_ALIGNED ? 0 : early >> 8 * half & 15);
        }
        if (format::ELEMENTS < LS_CHUNK && chunk == layout.short_chunk && real) {
            const int bytes = args.k % LS_CHUNK / format::ELEMENTS * ls_block_bytes(TYPE);
            clear_tail(rows[0], bytes, format::BYTES);
            clear_tail(rows[1], bytes, format::BYTES);
        }
        const char *book = shared_pointer<char>(slots + args.memory.book_at);
        decoder<TYPE> halves[2] = {span_source{shared_pointer<char>(rows[0]), lane_index() % ROW_LANES, book},
                                   span_source{shared_pointer<char>(rows[1]), lane_index() % ROW_LANES, book}};
        sum_chunk(halves, queue, args.k >> 31, sums);
    }

    /* Takes the rehearsal, or rounds for as long as they have this type. Returns false after the last tile. */
    template <int TYPE> METHOD bool take_rounds() {
        const uint32_t place =
            opaque(real * (opaque(lane_index() / ROW_LANES) * ROUND_PITCH<TYPE> + piece * chunk_format<TYPE>::BYTES));
#pragma unroll 1
        do {
            if (chunk < layout.chunks) {
                take_chunk<TYPE>(place);
            }
            if (!real) {
                break;
            }
            arrive_if(true, ring.emptied());
            ring.advance();
            chunk += LS_PIECES;
            if (chunk - piece >= layout.chunks) {
                hand_over();
                if (note.z == 0) {
                    return false;
                }
                begin_tile();
            }
            await_round();
        } while (note.x == TYPE);
        return true;
    }

    template <int FAMILY> METHOD void run() {
#pragma unroll 1
        for (bool goes_on = true; goes_on;) {
            with_weight_type<FAMILY>(note.x, [&](auto tag) { goes_on = take_rounds<tag.value>(); });
            if (!real) {
                __syncwarp(); /* what it decoded is written next */
                await_earlier_kernels(job);
                const ls_cohort cohort = narrow_tile(args, job, layout, blockIdx.x, true).cohort;
                queue.announce(args, job, cohort.first, cohort.count, piece);
                queue.load(STEP_PAIRS);
                queue.touch_rest();
                if (cohort.count == 0) {
                    return;
                }
                real = 1;
                begin_tile();
                await_round();
            }
        }
    }
};

#endif
