// Writes each op as a line of a file, exactly once, however often this is killed.
//
// archive CONSUMER ADDRESS
//
// The lines go to archive.txt. A commit is the renaming of archive.state, which holds their length
// and the checkpoint. Whatever lies beyond that length is cut off at the next start.

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <oncewire.h>

typedef struct {
    FILE *lines;
    unsigned char checkpoint[1 << 16];
} archive;

static void check(oncewire_status status) {
    if (status != ONCEWIRE_OK) {
        fprintf(stderr, "archive: %s\n", oncewire_last_error());
        exit(EXIT_FAILURE);
    }
}

static bool is_on_disk(FILE *file) {
    return fflush(file) == 0 && !ferror(file) && fdatasync(fileno(file)) == 0;
}

static int load(void *context, oncewire_bytes *checkpoint) {
    archive *store = (archive *)context;
    long length = 0;
    FILE *state = fopen("archive.state", "rb");
    if (state != NULL) {
        bool has_length = fread(&length, sizeof length, 1, state) == 1;
        checkpoint->data = store->checkpoint;
        checkpoint->len = fread(store->checkpoint, 1, sizeof store->checkpoint, state);
        if (fclose(state) != 0 || !has_length || checkpoint->len == 0) {
            return EIO;
        }
    } else if (errno != ENOENT) {
        return errno;
    }
    if (store->lines != NULL) {
        fclose(store->lines);
    }
    store->lines = fopen("archive.txt", "ab");
    bool is_cut = store->lines != NULL && ftruncate(fileno(store->lines), length) == 0;
    return is_cut && fseek(store->lines, 0, SEEK_END) == 0 ? 0 : EIO;
}

static int commit(void *context, const oncewire_op *ops, size_t count, oncewire_bytes checkpoint) {
    FILE *lines = ((archive *)context)->lines;
    for (size_t i = 0; i < count; i++) {
        fwrite(ops[i].payload.data, 1, ops[i].payload.len, lines);
        fputc('\n', lines);
    }
    long length = ftell(lines);
    FILE *state = is_on_disk(lines) ? fopen("archive.next", "wb") : NULL;
    if (state == NULL) {
        return EIO;
    }
    fwrite(&length, sizeof length, 1, state);
    fwrite(checkpoint.data, 1, checkpoint.len, state);
    bool is_written = is_on_disk(state);
    return fclose(state) == 0 && is_written ? rename("archive.next", "archive.state") : EIO;
}

// The rename is durable only once its directory is.
static int sync_directory(void *context) {
    (void)context;
    int directory = open(".", O_RDONLY);
    if (directory < 0) {
        return errno;
    }
    int outcome = fsync(directory);
    close(directory);
    return outcome;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: archive CONSUMER ADDRESS\n");
        return 2;
    }
    oncewire_config *config = NULL;
    oncewire_node *node = NULL;
    check(oncewire_config_new(argv[1], &config));
    check(oncewire_config_connect(config, argv[2]));
    check(oncewire_node_spawn(config, &node));
    oncewire_config_free(config);

    static archive store;
    oncewire_sink sink = {&store, commit, load, sync_directory, NULL, false};
    oncewire_consumer *consumer = NULL;
    check(oncewire_consumer_run(node, argv[1], NULL, &sink, &consumer));
    for (;;) {
        char event[512];
        check(oncewire_node_next_event(node, ONCEWIRE_FOREVER, event, sizeof event));
        fprintf(stderr, "archive: %s\n", event);
    }
}
