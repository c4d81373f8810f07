// A shop writes orders straight into its ring, on a node with a thread of its own.
// An office adds them up, on a node that sits in this program's poll(2) loop.
//
// cc orders.c $(pkg-config --cflags --libs oncewire)

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <oncewire.h>

enum { ORDERS = 1000, RING_SIZE = 1 << 20 };

typedef struct {
    uint64_t count;
    uint64_t pence;
} takings;

static void check(oncewire_status status) {
    if (status != ONCEWIRE_OK) {
        fprintf(stderr, "orders: %s\n", oncewire_last_error());
        exit(EXIT_FAILURE);
    }
}

static int add_up(void *context, const oncewire_op *ops, size_t count, oncewire_bytes checkpoint) {
    (void)checkpoint; // A sink that outlives the process would store it with the sums.
    takings sums = *(takings *)context;
    for (size_t i = 0; i < count; i++) {
        uint32_t pence = 0;
        if (ops[i].payload.len != sizeof pence) {
            return 1;
        }
        memcpy(&pence, ops[i].payload.data, sizeof pence);
        sums.count += 1;
        sums.pence += pence;
    }
    *(takings *)context = sums; // Nothing changes until nothing can fail.
    return 0;
}

static void take_orders(oncewire_producer *orders) {
    for (uint32_t pence = 1; pence <= ORDERS; pence++) {
        void *room = NULL;
        check(oncewire_claim(orders, sizeof pence, ONCEWIRE_FOREVER, &room));
        memcpy(room, &pence, sizeof pence);
        check(oncewire_publish(orders, sizeof pence, NULL));
    }
}

static takings run_office(uint16_t shop_port) {
    char address[32];
    snprintf(address, sizeof address, "127.0.0.1:%d", shop_port);
    oncewire_config *config = NULL;
    oncewire_node *office = NULL;
    oncewire_driver *driver = NULL;
    check(oncewire_config_new("office", &config));
    check(oncewire_config_connect(config, address));
    check(oncewire_node_build(config, &office, &driver));
    oncewire_config_free(config);

    takings sums = {0, 0};
    oncewire_sink sink = {&sums, add_up, NULL, NULL, NULL, true};
    oncewire_consumer *billing = NULL;
    check(oncewire_consumer_run(office, "billing", "orders", &sink, &billing));
    while (sums.count < ORDERS) {
        struct pollfd watched = {oncewire_driver_fd(driver), POLLIN, 0};
        int timeout_ms = 0;
        check(oncewire_driver_next_timeout(driver, &timeout_ms));
        poll(&watched, 1, timeout_ms);
        check(oncewire_driver_poll(driver, 0));
    }
    check(oncewire_consumer_close(billing));
    oncewire_node_free(office);
    check(oncewire_driver_free(driver));
    return sums;
}

int main(void) {
    oncewire_config *config = NULL;
    oncewire_node *shop = NULL;
    check(oncewire_config_new("shop", &config));
    check(oncewire_config_listen(config, "127.0.0.1:0"));
    check(oncewire_node_spawn(config, &shop));
    oncewire_config_free(config);

    oncewire_producer *orders = NULL;
    check(oncewire_producer_open(shop, "orders", NULL, RING_SIZE, NULL, &orders));
    take_orders(orders);
    takings sums = run_office(oncewire_node_port(shop));
    printf("%" PRIu64 " orders came to %" PRIu64 " pence\n", sums.count, sums.pence);

    check(oncewire_producer_close(orders));
    oncewire_node_free(shop);
    return EXIT_SUCCESS;
}
