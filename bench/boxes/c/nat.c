/* A NAT to one address, whose mappings are independent of the destination and end when idle. */
#include "box.h"

#define FIRST_PORT 1024
#define PORTS (65536 - FIRST_PORT)
#define PORTS_TRIED 16

struct end {
	__be32 address;
	__be16 port;
	__u16 protocol;
};

struct mapping {
	__u64 expires;
	__be16 port;
};

TABLE(outward, HASH, struct end, struct mapping, 2 * PORTS);
/* By outside end. Whoever adds a row here has the port. */
TABLE(inward, HASH, struct end, struct end, 2 * PORTS);

static __always_inline struct mapping *open_mapping(struct end *inside, __u64 now)
{
	for (int tried = 0; tried < PORTS_TRIED; tried++) {
		__be16 port = bpf_htons(FIRST_PORT + bpf_get_prandom_u32() % PORTS);
		struct end outside = { bpf_htonl(ADDRESS), port, inside->protocol };
		struct end *holder = bpf_map_lookup_elem(&inward, &outside);
		struct mapping *held = holder ? bpf_map_lookup_elem(&outward, holder) : NULL;
		struct mapping made = { now + TIMEOUT_TICKS, port };

		if (held && held->expires <= now) {
			bpf_map_delete_elem(&outward, holder);
			bpf_map_delete_elem(&inward, &outside);
		}
		if (bpf_map_update_elem(&inward, &outside, inside, BPF_NOEXIST))
			continue;
		if (bpf_map_update_elem(&outward, inside, &made, BPF_NOEXIST))
			bpf_map_delete_elem(&inward, &outside);
		return bpf_map_lookup_elem(&outward, inside);
	}
	return NULL;
}

static __always_inline bool handle(context *ctx, struct headers *h)
{
	struct end inside = { h->ip.saddr, h->udp.source, h->ip.protocol };
	struct mapping *mapping = bpf_map_lookup_elem(&outward, &inside);
	__u64 now = bpf_jiffies64();

	if (!mapping && !(mapping = open_mapping(&inside, now)))
		return false;
	renew(&mapping->expires, now);
	h->ip.saddr = bpf_htonl(ADDRESS);
	h->udp.source = mapping->port;
	mend(ctx, h, inside.address, h->ip.saddr, inside.port, h->udp.source);
	return true;
}
