#include "cli/host/schedule.h"

#include "cli/common/progress.h"
#include "cli/common/util.h"

const struct schedule schedule_chain = {.name = "chain", .block = 1};
const struct schedule schedule_drafts = {.name = "drafts", .block = 5};

/* Those that can share a context stand together, since at depth each new one costs a copy of the prefix. */
const struct schedule schedules[SCHEDULE_COUNT] = {
    {.name = "repeat", .block = 1},
    {.name = "save-restore", .block = 1, .round_trip = true},
    {.name = "blocks-2", .block = 2},
    {.name = "blocks-5", .block = 5},
    {.name = "blocks-9", .block = 9},
    {.name = "blocks-37", .block = 37},
    {.name = "blocks-23-last", .block = 23, .last_logits_only = true},
    {.name = "wrong-drafts", .block = 3, .wrong_drafts = 2},
    {.name = "prefill", .block = MAX_BATCH},
    {.name = "prefill-ubatch-48", .block = MAX_BATCH, .ubatch = 48},
    /* A server reads a long prompt like this. In a ubatch without outputs, the last layer's nodes are empty. */
    {.name = "prefill-ubatch-last", .block = MAX_BATCH, .ubatch = 48, .last_logits_only = true},
    {.name = "neighbours-separate", .block = 3, .layout = CACHE_SEPARATE},
    {.name = "neighbours-shared", .block = 3, .layout = CACHE_SHARED},
    {.name = "neighbours-leaving", .block = 3, .layout = CACHE_SHARED, .neighbours_leave = true},
};

struct player {
    struct session *session;
    const struct playback *playback;
    int step;
    int strangers;          /* drawn so far */
    int lengths[SEQUENCES]; /* of the neighbours */
};

bool schedule_wants_logits(const struct playback *playback, int index) {
    const struct schedule *schedule = playback->schedule;
    return !schedule->last_logits_only || (index + 1) % schedule->block == 0 || index + 1 == playback->draw.length;
}

int schedule_start(const struct session *session) {
    return session->depth + (session->medium ? session->medium->positions : 0);
}

static void add_stranger(struct player *player, int sequence, int position) {
    session_add(player->session, sequence, position, session_stranger(player->session, player->strangers++), true);
}

/* Adds one or two tokens, so that the sequences of a batch differ in length. */
static void add_neighbour(struct player *player, int sequence) {
    const int count = 1 + (int)(model_random(player->session->model, STREAM_NEIGHBOURS, player->strangers) % 2);
    for (int i = 0; i < count; i++) {
        add_stranger(player, sequence, player->lengths[sequence]++);
    }
}

/* Returns the row of the block's first token. */
static int add_block(struct player *player, int first, int end) {
    struct session *session = player->session;
    const struct playback *playback = player->playback;
    const int first_row = session->count;
    for (int index = first; index < end; index++) {
        session_add(session, session->sequence, schedule_start(session) + index,
                    session_token(session, playback->draw.stream, index), schedule_wants_logits(playback, index));
    }
    for (int i = 0; i < playback->schedule->wrong_drafts; i++) {
        add_stranger(player, session->sequence, schedule_start(session) + end + i);
    }
    return first_row;
}

/* The sequences take turns to lead, which moves the probed one through the rows of the batch. */
static int build_batch(struct player *player, int first, int end) {
    const int sequences = player->playback->schedule->layout == CACHE_ALONE ? 1 : SEQUENCES;
    int first_row = 0;
    for (int i = 0; i < sequences; i++) {
        const int sequence = (player->step + i) % sequences;
        if (sequence == player->session->sequence) {
            first_row = add_block(player, first, end);
        } else {
            add_neighbour(player, sequence);
        }
    }
    return first_row;
}

/* The host fills the lowest free cells first, so the probed sequence's later keys land before earlier ones. */
static void let_a_neighbour_leave(struct player *player) {
    const int sequence = player->step % SEQUENCES;
    if (sequence != player->session->sequence) {
        session_truncate(player->session, sequence, 0);
        player->lengths[sequence] = 0;
    }
}

/* A batch holds tokens or embeddings, so a server's other clients go before the medium, and take the first cells. */
static void feed_medium(struct player *player) {
    struct session *session = player->session;
    const struct schedule *schedule = player->playback->schedule;
    session->prefilling = true;
    for (int sequence = 0; sequence < SEQUENCES && schedule->layout != CACHE_ALONE; sequence++) {
        if (sequence != session->sequence) {
            add_neighbour(player, sequence);
            session_decode(session);
        }
    }
    medium_decode(session->medium, session, schedule->block);
    session->prefilling = false;
}

static int ubatch_for(const struct medium *medium, const struct schedule *schedule) {
    const int least = medium ? medium->least_batch : 0;
    return !schedule->ubatch ? MAX_BATCH : schedule->ubatch < least ? least : schedule->ubatch;
}

/* The host takes snapshots only in a batch that is at most one token longer than their number. After a
 * longer one it still agrees to remove tokens, and goes on from a wrong state. */
static int snapshots_for(const struct model *model, const struct schedule *schedule) {
    return model->is_recurrent && schedule->wrong_drafts ? schedule->block + schedule->wrong_drafts - 1 : 0;
}

bool schedule_play(struct session *session, const struct playback *playback) {
    const struct schedule *schedule = playback->schedule;
    const int length = playback->draw.length;
    const int stop = playback->stop_after > 0 ? playback->stop_after : length;
    struct player player = {.session = session, .playback = playback};
    session_begin(session, &(struct context_kind){.layout = schedule->layout,
                                                  .ubatch = ubatch_for(session->medium, schedule),
                                                  .snapshots = snapshots_for(session->model, schedule),
                                                  .observer = playback->observer,
                                                  .observer_data = playback->observer ? playback->data : NULL});
    if (session->medium) {
        feed_medium(&player);
    }
    for (int first = 0; first < stop; first += schedule->block, player.step++) {
        const int end = first + schedule->block < length ? first + schedule->block : length;
        progress(playback->label, first, stop);
        if (schedule->round_trip && first == length / 2) {
            session_round_trip(session);
        }
        const int first_row = build_batch(&player, first, end);
        session_decode(session);
        for (int index = first; index < end && playback->on_logits; index++) {
            if (schedule_wants_logits(playback, index)) {
                playback->on_logits(playback->data, index, session_logits(session, first_row + index - first));
            }
        }
        if (schedule->wrong_drafts && !session_truncate(session, session->sequence, schedule_start(session) + end)) {
            return false;
        }
        if (schedule->neighbours_leave) {
            let_a_neighbour_leave(&player);
        }
    }
    return true;
}
