/* A balancer that hashes a new flow to a back end, and keeps it there until it has been idle. */
#include "box.h"

struct flow {
	__be32 client;
	__be16 client_port, server_port;
	__u32 protocol;
};

struct choice {
	__u64 expires;
	__u32 backend;
};

const volatile __u32 backends[] = { BACKENDS };
TABLE(flows, HASH, struct flow, struct choice, 1 << 17);

static __always_inline bool handle(context *ctx, struct headers *h)
{
	struct flow flow = { h->ip.saddr, h->udp.source, h->udp.dest, h->ip.protocol };
	__u64 now = bpf_jiffies64();
	struct choice *known, made = { now + TIMEOUT_TICKS };

	if (h->ip.daddr != bpf_htonl(ADDRESS))
		return true;
	known = bpf_map_lookup_elem(&flows, &flow);
	if (known && known->expires > now) {
		renew(&known->expires, now);
		made.backend = known->backend;
	} else {
		__u64 hash = ((__u64)flow.client << 16 | flow.client_port) * MULTIPLIER >> 32;

		made.backend = backends[hash % (sizeof(backends) / sizeof(*backends))];
		if (bpf_map_update_elem(&flows, &flow, &made, BPF_ANY))
			return false;
	}
	h->ip.daddr = bpf_htonl(made.backend);
	mend(ctx, h, bpf_htonl(ADDRESS), h->ip.daddr, 0, 0);
	return true;
}
