/* What each middlebox in C does around its own job: it reads the headers, leaves the host's own
 * traffic alone, counts, lowers the TTL, and sends to a fixed next hop.
 *
 * These are the benchmark's limit, so they take the short cuts that one who writes a program for
 * one site would: IPv4 TCP and UDP only, the forward direction only, and all settings as
 * constants. by_hand.py writes those into settings.h. -DIN_XDP chooses the hook.
 */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/pkt_cls.h>
#include <linux/tcp.h>
#include <linux/udp.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "settings.h"

#ifdef IN_XDP
typedef struct xdp_md context;
#define HOOK "xdp"
#define DROP XDP_DROP
#define TO_HOST XDP_PASS
#else
typedef struct __sk_buff context;
#define HOOK "tc"
#define DROP TC_ACT_SHOT
#define TO_HOST TC_ACT_UNSPEC
#endif

#define TABLE(name, kind, key_type, value_type, capacity) \
	struct { \
		__uint(type, BPF_MAP_TYPE_##kind); \
		__type(key, key_type); \
		__type(value, value_type); \
		__uint(max_entries, capacity); \
	} name SEC(".maps")

#define MORE_FRAGMENTS_AND_OFFSET 0x3FFF

struct headers {
	struct ethhdr ethernet;
	struct iphdr ip;
	union {
		struct udphdr udp;
		struct tcphdr tcp;
	};
} __attribute__((packed, aligned(2)));

struct counters {
	__u64 forwarded, dropped;
};
TABLE(counters, PERCPU_ARRAY, __u32, struct counters, 1);

/* The middlebox itself. It returns whether the packet goes on. */
static __always_inline bool handle(context *ctx, struct headers *h);

static __always_inline struct headers *headers_of(context *ctx)
{
	struct headers *h = (void *)(long)ctx->data;

	return (void *)(&h->udp + 1) <= (void *)(long)ctx->data_end ? h : NULL;
}

/* RFC 1624, equation 3. */
static __always_inline __u16 mended(__u16 checksum, __u32 old, __u32 new)
{
	__u64 sum = (__u64)(__u16)~checksum + (__u32)~old + new;

	sum = (sum & 0xFFFF) + (sum >> 16);
	sum = (sum & 0xFFFF) + (sum >> 16);
	return ~(sum + (sum >> 16));
}

/* Mends the checksums for a new address and port. In tc, `h` is invalid afterwards. */
static __always_inline void mend(context *ctx, struct headers *h, __be32 old, __be32 new,
				 __be16 old_port, __be16 new_port)
{
	bool is_udp = h->ip.protocol == IPPROTO_UDP;

	h->ip.check = mended(h->ip.check, old, new);
#ifdef IN_XDP
	if (!is_udp && (void *)(h + 1) <= (void *)(long)ctx->data_end)
		h->tcp.check = mended(mended(h->tcp.check, old, new), old_port, new_port);
	else if (is_udp && h->udp.check)
		h->udp.check = mended(mended(h->udp.check, old, new), old_port, new_port) ?: 0xFFFF;
#else
	/* Only the kernel knows whether the checksum is yet to be completed by a NIC. */
	__u32 at = is_udp ? offsetof(struct headers, udp.check) : offsetof(struct headers, tcp.check);
	__u64 flags = is_udp ? BPF_F_MARK_MANGLED_0 : 0;

	bpf_l4_csum_replace(ctx, at, old, new, flags | BPF_F_PSEUDO_HDR | sizeof(new));
	if (old_port != new_port)
		bpf_l4_csum_replace(ctx, at, old_port, new_port, flags | sizeof(new_port));
#endif
}

/* Time-outs count in the kernel's ticks, which cost no call to read. */
static __always_inline void renew(__u64 *expires, __u64 now)
{
	if (*expires != now + TIMEOUT_TICKS)
		*expires = now + TIMEOUT_TICKS;
}

SEC(HOOK) int box(context *ctx)
{
	struct headers *h = headers_of(ctx);
	__u32 first = 0;
	struct counters *counted = bpf_map_lookup_elem(&counters, &first);

	if (!counted || !h || h->ethernet.h_proto != bpf_htons(ETH_P_IP))
		return TO_HOST;
	if (h->ip.daddr == bpf_htonl(OWN_ADDRESS) || IN_MULTICAST(bpf_ntohl(h->ip.daddr)))
		return TO_HOST;
	if (h->ip.version != 4 || h->ip.ihl != 5 || h->ip.ttl <= 1 ||
	    h->ip.frag_off & bpf_htons(MORE_FRAGMENTS_AND_OFFSET) ||
	    bpf_ntohs(h->ip.tot_len) > ETH_DATA_LEN ||
	    (h->ip.protocol != IPPROTO_UDP && h->ip.protocol != IPPROTO_TCP) ||
	    !handle(ctx, h) || !(h = headers_of(ctx))) {
		counted->dropped++;
		return DROP;
	}
	h->ip.ttl--;
	h->ip.check = mended(h->ip.check, bpf_htons(0x0100), 0);
	__builtin_memcpy(h, (__u8[]){ NEXT_HOP_MACS }, 2 * ETH_ALEN);
	counted->forwarded++;
	return bpf_redirect(EGRESS, 0);
}

char licence[] SEC("license") = "Dual MIT/GPL";
