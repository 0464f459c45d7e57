#include "shim.h"

#include <errno.h>
#include <string.h>

#include <infiniband/ib.h>

// Requests chained on the stack for one call, and so for one doorbell.
enum { CHAIN = 64 };

static int chain_length(int left)
{
	return left < CHAIN ? left : CHAIN;
}

static void fill_send(struct ibv_send_wr *wr, struct shim_send *send, uint32_t max_inline)
{
	// To a ConnectX, a part of length zero is one of 2 GiB.
	bool first = send->parts[0].length, second = send->parts[1].length;
	uint64_t length = (uint64_t)send->parts[0].length + send->parts[1].length;

	*wr = (struct ibv_send_wr){
		.wr_id = send->id,
		.next = wr + 1,
		.sg_list = first ? &send->parts[0] : &send->parts[1],
		.num_sge = first + second,
		.opcode = IBV_WR_SEND,
		.wr.ud = { .ah = (struct ibv_ah *)send->ah, .remote_qpn = send->qpn, .remote_qkey = send->qkey },
	};
	if (send->signaled)
		wr->send_flags |= IBV_SEND_SIGNALED;
	if (length && length <= max_inline)
		wr->send_flags |= IBV_SEND_INLINE;
}

struct shim_progress shim_post_send(struct ibv_qp *qp, uint32_t max_inline, struct shim_send *batch, int count)
{
	struct ibv_send_wr chain[CHAIN];

	for (int done = 0; done < count; done += CHAIN) {
		struct ibv_send_wr *refused = NULL;
		int n = chain_length(count - done);

		for (int i = 0; i < n; i++)
			fill_send(&chain[i], &batch[done + i], max_inline);
		chain[n - 1].next = NULL;
		int error = ibv_post_send(qp, chain, &refused);
		if (error)
			return (struct shim_progress){ done + (refused ? refused - chain : 0), error > 0 ? error : EINVAL };
	}
	return (struct shim_progress){ count, 0 };
}

struct shim_progress shim_post_receive(struct ibv_qp *qp, struct ibv_srq *srq, struct shim_receive *batch, int count)
{
	struct ibv_recv_wr chain[CHAIN];

	for (int done = 0; done < count; done += CHAIN) {
		struct ibv_recv_wr *refused = NULL;
		int n = chain_length(count - done);

		for (int i = 0; i < n; i++) {
			struct shim_receive *receive = &batch[done + i];

			chain[i] = (struct ibv_recv_wr){
				.wr_id = receive->id,
				.next = &chain[i + 1],
				.sg_list = &receive->buffer,
				.num_sge = receive->buffer.length != 0,
			};
		}
		chain[n - 1].next = NULL;
		int error = srq ? ibv_post_srq_recv(srq, chain, &refused) : ibv_post_recv(qp, chain, &refused);
		// mlx4 answers -1, not an errno, when a shared queue is full.
		if (error)
			return (struct shim_progress){ done + (refused ? refused - chain : 0), error > 0 ? error : ENOMEM };
	}
	return (struct shim_progress){ count, 0 };
}

static struct shim_completion completion_of(const struct ibv_wc *wc, bool has_lids)
{
	struct shim_completion out = { .id = wc->wr_id, .status = wc->status, .qpn = wc->qp_num };

	// Providers leave the other fields of a send or a failure unwritten.
	if (wc->status == IBV_WC_SUCCESS && wc->opcode & IBV_WC_RECV) {
		out.length = wc->byte_len;
		out.source_qpn = wc->src_qp;
		out.source_lid = has_lids ? wc->slid : 0;
		out.has_grh = wc->wc_flags & IBV_WC_GRH;
	}
	return out;
}

struct shim_progress shim_poll(struct ibv_cq *cq, bool has_lids, struct shim_completion *batch, int count)
{
	struct ibv_wc polled[CHAIN];
	int done = 0, n = CHAIN;

	while (done < count && n == CHAIN) {
		n = ibv_poll_cq(cq, chain_length(count - done), polled);
		if (n < 0)
			return (struct shim_progress){ done, EIO };
		for (int i = 0; i < n; i++)
			batch[done++] = completion_of(&polled[i], has_lids);
	}
	return (struct shim_progress){ done, 0 };
}

// Each event is acknowledged as it is read, so destroying a CQ never waits. The
// kernel withdraws those that were not read.
int shim_drain(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;
	void *context;

	while (!ibv_get_cq_event(channel, &cq, &context))
		ibv_ack_cq_events(cq, 1);
	return errno == EAGAIN ? 0 : errno;
}

int shim_next_event(struct ibv_context *context, struct shim_event *out)
{
	struct ibv_async_event event;

	errno = 0;
	if (ibv_get_async_event(context, &event))
		return errno ? errno : EIO;
	out->kind = event.event_type;
	switch (event.event_type) {
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		// Only the missing acknowledgement keeps the queue pair from being freed.
		out->subject = event.element.qp->qp_num;
		break;
	default:
		out->subject = event.element.port_num;
	}
	ibv_ack_async_event(&event);
	return 0;
}

int shim_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *out)
{
	return ibv_query_port(context, port, out);
}

struct ibv_mr *shim_register(struct ibv_pd *pd, void *memory, size_t length)
{
	// Data is read only after its completion, so the order of the card's writes
	// is free. Cards that cannot relax it ignore the flag.
	return ibv_reg_mr(pd, memory, length, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING);
}

union group_address {
	struct sockaddr any;
	struct sockaddr_ib ib;
	struct sockaddr_in ip;
};

// AF_IB is the one family that the kernel takes for a literal MGID. RoCE v2 has
// only IPv4 groups, whose GIDs are mapped addresses.
static void name_group(union group_address *out, const uint8_t *mgid)
{
	memset(out, 0, sizeof(*out)); // leaving finds the group by memcmp
	if (mgid[0] != 0xff) {
		out->ip.sin_family = AF_INET;
		memcpy(&out->ip.sin_addr, &mgid[12], sizeof(out->ip.sin_addr));
	} else {
		out->ib.sib_family = AF_IB;
		memcpy(&out->ib.sib_addr, mgid, sizeof(out->ib.sib_addr));
	}
}

int shim_join(struct rdma_cm_id *id, uint32_t ifindex, const uint8_t *link_local, const uint8_t *mgid, bool send_only)
{
	struct sockaddr_in6 local = { .sin6_family = AF_INET6, .sin6_scope_id = ifindex };
	union group_address group;
	struct rdma_cm_join_mc_attr_ex join = {
		.comp_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
		.join_flags = send_only ? RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER : RDMA_MC_JOIN_FLAG_FULLMEMBER,
		.addr = &group.any,
	};

	memcpy(&local.sin6_addr, link_local, sizeof(local.sin6_addr));
	name_group(&group, mgid);
	errno = 0;
	if (rdma_bind_addr(id, (struct sockaddr *)&local) || rdma_join_multicast_ex(id, &join, NULL))
		return errno ? errno : EIO;
	return 0;
}

int shim_leave(struct rdma_cm_id *id, const uint8_t *mgid)
{
	union group_address group;

	name_group(&group, mgid);
	return rdma_leave_multicast(id, &group.any) ? errno : 0;
}
