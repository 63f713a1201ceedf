/* A firewall without state, where the first rule that matches wins and has its hits counted.
 *
 * A short list is unrolled into comparisons. A long one is a tuple space in constant arrays, so a
 * packet makes no call into the kernel.
 */
#include "box.h"

struct rule {
	__u32 source, source_mask, destination, destination_mask;
	__u16 low_port, high_port, next;
	__u8 protocol, allows;
};

struct group {
	__u32 source_mask, destination_mask;
};

struct hits {
	__u64 packets, bytes;
};

/* The last rule is the default, and ends each bucket's list. */
static const struct rule rules[] = { RULES };
#define DEFAULT (sizeof(rules) / sizeof(*rules) - 1)
#define MAX_UNROLLED 16

static const struct group groups[] = { GROUPS };
static const __u16 buckets[1 << BUCKET_BITS] = { BUCKETS };
TABLE(hits, PERCPU_ARRAY, __u32, struct hits, DEFAULT + 1);

static __always_inline bool matches(const struct rule *rule, __u32 source, __u32 destination,
				    __u8 protocol, __u16 port)
{
	return (source & rule->source_mask) == rule->source &&
	       (destination & rule->destination_mask) == rule->destination &&
	       (!rule->protocol || rule->protocol == protocol) && port >= rule->low_port &&
	       port <= rule->high_port;
}

static __always_inline __u64 first_match(struct headers *h)
{
	__u32 source = bpf_ntohl(h->ip.saddr), destination = bpf_ntohl(h->ip.daddr);
	__u16 port = bpf_ntohs(h->udp.dest);
	__u64 best = DEFAULT;

	if (DEFAULT <= MAX_UNROLLED) {
#pragma unroll
		for (__u32 number = 0; number < DEFAULT; number++)
			if (matches(&rules[number], source, destination, h->ip.protocol, port))
				return number;
		return DEFAULT;
	}
#pragma unroll
	for (__u32 each = 0; each < sizeof(groups) / sizeof(*groups); each++) {
		__u64 key = (__u64)(source & groups[each].source_mask) << 32 |
			    (destination & groups[each].destination_mask);
		__u64 number = buckets[key * MULTIPLIER >> (64 - BUCKET_BITS)];

		for (__u32 step = 0; step < LONGEST_BUCKET && number < best; step++) {
			if (matches(&rules[number], source, destination, h->ip.protocol, port))
				best = number;
			number = rules[number].next;
		}
	}
	return best;
}

static __always_inline bool handle(context *ctx, struct headers *h)
{
	__u64 number = first_match(h);
	__u32 key = number;
	struct hits *hit = bpf_map_lookup_elem(&hits, &key);

	if (!hit)
		return false;
	hit->packets++;
	hit->bytes += bpf_ntohs(h->ip.tot_len) + ETH_HLEN;
	return rules[number].allows;
}
