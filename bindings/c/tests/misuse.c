// Each mistake gets its code and a message, and leaves the handles working.

#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <oncewire.h>

#define EXPECT(call, status, words) expect(__LINE__, (call), (status), (words))
#define OK(call) EXPECT(call, ONCEWIRE_OK, "")
#define HOLDS(condition) OK((condition) ? ONCEWIRE_OK : ONCEWIRE_FAILED)

enum { RING_SIZE = 1 << 16, PATIENCE_MS = 60000 };

static void expect(int line, oncewire_status found, oncewire_status wanted, const char *words) {
    if (found != wanted || strstr(oncewire_last_error(), words) == NULL) {
        fprintf(stderr, "line %d: status %d, with: %s\n", line, found, oncewire_last_error());
        exit(EXIT_FAILURE);
    }
}

typedef struct {
    oncewire_driver *driver;
    int failures_left;
    int releases;
    char seen[64];
} record;

static int commit(void *context, const oncewire_op *ops, size_t count, oncewire_bytes checkpoint) {
    record *log = (record *)context;
    HOLDS(checkpoint.len > 0);
    if (log->driver != NULL) {
        EXPECT(oncewire_driver_poll(log->driver, 0), ONCEWIRE_INVALID, "callback");
        EXPECT(oncewire_driver_free(log->driver), ONCEWIRE_INVALID, "callback");
    }
    if (count > 0 && log->failures_left-- > 0) {
        return 7;
    }
    for (size_t i = 0; i < count; i++) {
        size_t used = strlen(log->seen);
        snprintf(log->seen + used, sizeof log->seen - used, "%s %d %c %.*s;", ops[i].producer,
                 (int)ops[i].seq, ops[i].key.data == NULL ? '-' : ops[i].key.data[0],
                 (int)ops[i].payload.len, (const char *)ops[i].payload.data);
    }
    return 0;
}

static int load_rubbish(void *context, oncewire_bytes *checkpoint) {
    (void)context;
    checkpoint->data = (const uint8_t *)"\1rubbish";
    checkpoint->len = strlen("\1rubbish");
    return 0;
}

static void release(void *context) { ((record *)context)->releases += 1; }

static oncewire_node *spawn(void) {
    oncewire_config *config = NULL;
    oncewire_node *node = NULL;
    OK(oncewire_config_new("desk", &config));
    OK(oncewire_node_spawn(config, &node));
    EXPECT(oncewire_config_plaintext(config), ONCEWIRE_INVALID, "has been used");
    oncewire_config_free(config);
    return node;
}

static void bad_settings_are_named(void) {
    oncewire_config *config = NULL;
    oncewire_node *node = NULL;
    EXPECT(oncewire_config_new(NULL, &config), ONCEWIRE_INVALID, "`name` may not be NULL");
    EXPECT(oncewire_config_new("caf\xe9", &config), ONCEWIRE_INVALID, "UTF-8");
    OK(oncewire_config_new("desk", &config));
    EXPECT(oncewire_config_tls(config, "no.pem", "no.key", "ca.pem"), ONCEWIRE_INVALID, "no.pem");
    OK(oncewire_config_connect(config, "nowhere"));
    EXPECT(oncewire_node_spawn(config, &node), ONCEWIRE_INVALID, "not an address");
    HOLDS(node == NULL);
    oncewire_config_free(config);
    oncewire_node_free(NULL);
}

static void a_producer_outlasts_mistakes_and_its_node(void) {
    static const char large[RING_SIZE] = "";
    const char *expected[] = {"absent", NULL};
    oncewire_node *node = spawn();
    oncewire_producer *producer = NULL;
    void *room = NULL;
    uint64_t seq = 0;
    EXPECT(oncewire_producer_open(node, "p", NULL, 1, NULL, &producer), ONCEWIRE_INVALID, "KiB");
    EXPECT(oncewire_producer_open(node, "p", "/dev/null/ring", RING_SIZE, NULL, &producer),
           ONCEWIRE_RING, "/dev/null/ring");
    OK(oncewire_producer_open(node, "p", NULL, RING_SIZE, expected, &producer));
    EXPECT(oncewire_append(producer, NULL, 1, 0, NULL), ONCEWIRE_INVALID, "`payload`");
    EXPECT(oncewire_append(producer, large, sizeof large, 0, NULL), ONCEWIRE_TOO_LARGE, "split");
    EXPECT(oncewire_claim(producer, SIZE_MAX, 0, &room), ONCEWIRE_TOO_LARGE, "split");
    EXPECT(oncewire_publish(producer, 0, NULL), ONCEWIRE_INVALID, "no claim");
    OK(oncewire_claim(producer, 4, 0, &room));
    EXPECT(oncewire_append(producer, "x", 1, 0, NULL), ONCEWIRE_INVALID, "has a claim");
    EXPECT(oncewire_publish(producer, 5, NULL), ONCEWIRE_INVALID, "more than");
    OK(oncewire_append(producer, large, sizeof large / 2, 0, &seq));
    HOLDS(seq == 1);
    EXPECT(oncewire_append(producer, large, sizeof large / 2, 1, NULL), ONCEWIRE_TIMED_OUT, "full");
    EXPECT(oncewire_producer_wait(producer, 1, 99, 0), ONCEWIRE_INVALID, "ONCEWIRE_UNTIL");
    EXPECT(oncewire_producer_wait(producer, 1, ONCEWIRE_UNTIL_DURABLE, 1), ONCEWIRE_TIMED_OUT, "");
    oncewire_node_free(node);
    EXPECT(oncewire_append(producer, "x", 1, 0, NULL), ONCEWIRE_CLOSED, "closed");
    OK(oncewire_producer_close(producer));
}

static void a_failed_commit_is_told_of_and_tried_again(void) {
    // The first failures only find the op that is to blame.
    record log = {NULL, 4, 0, ""};
    oncewire_sink sink = {&log, commit, load_rubbish, NULL, release, false};
    oncewire_node *node = spawn();
    oncewire_producer *producer = NULL;
    oncewire_consumer *consumer = NULL;
    void *room = NULL;
    char event[256] = "";
    EXPECT(oncewire_consumer_run(node, "c", NULL, &sink, &consumer), ONCEWIRE_SINK, "damaged");
    HOLDS(log.releases == 1);
    sink.load = NULL;
    OK(oncewire_consumer_run(node, "c", NULL, &sink, &consumer));
    OK(oncewire_producer_open(node, "p", NULL, RING_SIZE, NULL, &producer));
    OK(oncewire_append_keyed(producer, "k", 1, "tea", 3, 0, NULL));
    while (strstr(event, "commit callback returned 7") == NULL) {
        OK(oncewire_node_next_event(node, PATIENCE_MS, event, sizeof event));
    }
    OK(oncewire_claim(producer, 4, 0, &room));
    oncewire_discard(producer);
    OK(oncewire_append(producer, NULL, 0, 0, NULL));
    OK(oncewire_consumer_wait(consumer, "p", 2, PATIENCE_MS));
    OK(oncewire_consumer_close(consumer));
    HOLDS(log.releases == 2 && strcmp(log.seen, "p 1 k tea;p 2 - ;") == 0);
    OK(oncewire_claim(producer, 4, 0, &room));
    OK(oncewire_producer_close(producer));
    oncewire_node_free(node);
}

static void *use_from_afar(void *driver) {
    EXPECT(oncewire_driver_poll((oncewire_driver *)driver, 0), ONCEWIRE_INVALID, "thread");
    EXPECT(oncewire_driver_free((oncewire_driver *)driver), ONCEWIRE_INVALID, "thread");
    return NULL;
}

static void a_driver_keeps_to_its_thread(void) {
    record log = {NULL, 0, 0, ""};
    oncewire_sink sink = {&log, commit, NULL, NULL, NULL, true};
    oncewire_config *config = NULL;
    oncewire_node *node = NULL;
    oncewire_producer *producer = NULL;
    oncewire_consumer *consumer = NULL;
    pthread_t other = 0;
    OK(oncewire_config_new("desk", &config));
    OK(oncewire_node_build(config, &node, &log.driver));
    HOLDS(pthread_create(&other, NULL, use_from_afar, log.driver) == 0);
    HOLDS(pthread_join(other, NULL) == 0);
    OK(oncewire_producer_open(node, "p", NULL, RING_SIZE, NULL, &producer));
    OK(oncewire_consumer_run(node, "c", "p", &sink, &consumer));
    OK(oncewire_append(producer, "tea", 3, 0, NULL));
    EXPECT(oncewire_consumer_wait(consumer, "p", 1, PATIENCE_MS), ONCEWIRE_WOULD_BLOCK, "wait");
    while (oncewire_consumer_wait(consumer, "p", 1, 0) == ONCEWIRE_TIMED_OUT) {
        OK(oncewire_driver_poll(log.driver, PATIENCE_MS));
    }
    HOLDS(strcmp(log.seen, "p 1 - tea;") == 0);
    OK(oncewire_driver_free(log.driver));
    OK(oncewire_consumer_close(consumer));
    OK(oncewire_producer_close(producer));
    oncewire_node_free(node);
    oncewire_config_free(config);
}

static void no_wait_outlasts_a_driven_node(void) {
    oncewire_config *config = NULL;
    oncewire_node *node = NULL;
    oncewire_driver *driver = NULL;
    char event[256] = "";
    OK(oncewire_config_new("desk", &config));
    OK(oncewire_node_build(config, &node, &driver));
    oncewire_config_free(config);
    EXPECT(oncewire_node_next_event(node, ONCEWIRE_FOREVER, event, sizeof event),
           ONCEWIRE_WOULD_BLOCK, "wait");
    OK(oncewire_driver_free(driver));
    EXPECT(oncewire_node_next_event(node, ONCEWIRE_FOREVER, event, sizeof event), ONCEWIRE_CLOSED,
           "");
    oncewire_node_free(node);

    OK(oncewire_config_new("desk", &config));
    OK(oncewire_node_build(config, &node, &driver));
    oncewire_config_free(config);
    oncewire_node_free(node);
    oncewire_status status = ONCEWIRE_OK;
    while (status == ONCEWIRE_OK) {
        struct pollfd descriptor = {oncewire_driver_fd(driver), POLLIN, 0};
        int timeout_ms = 0;
        OK(oncewire_driver_next_timeout(driver, &timeout_ms));
        HOLDS(poll(&descriptor, 1, timeout_ms) >= 0);
        status = oncewire_driver_poll(driver, 0);
    }
    EXPECT(status, ONCEWIRE_CLOSED, "");
    OK(oncewire_driver_free(driver));
}

int main(void) {
    bad_settings_are_named();
    a_producer_outlasts_mistakes_and_its_node();
    a_failed_commit_is_told_of_and_tried_again();
    a_driver_keeps_to_its_thread();
    no_wait_outlasts_a_driven_node();
    puts("passed");
    return EXIT_SUCCESS;
}
