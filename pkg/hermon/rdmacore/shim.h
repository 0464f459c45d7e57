// The calls that Go cannot make well by itself: those that chain work requests,
// and those whose arguments are unions or macros. Each function that can fail
// returns an errno, whatever the convention of the verb behind it.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

struct shim_send {
	uint64_t id;
	struct ibv_sge parts[2];
	uintptr_t ah;
	uint32_t qpn, qkey;
	bool signaled;
};

// Laid out as hermon.Receive.
struct shim_receive {
	uint64_t id;
	struct ibv_sge buffer;
};

// Laid out as hermon.Completion.
struct shim_completion {
	uint64_t id;
	uint32_t status, qpn, length, source_qpn;
	uint16_t source_lid;
	bool has_grh;
};

// How much of a batch was done, and what stopped it.
struct shim_progress {
	int done, error;
};

struct shim_progress shim_post_send(struct ibv_qp *qp, uint32_t max_inline, struct shim_send *batch, int count);
// Posts to srq, or to qp if that is NULL.
struct shim_progress shim_post_receive(struct ibv_qp *qp, struct ibv_srq *srq, struct shim_receive *batch, int count);
struct shim_progress shim_poll(struct ibv_cq *cq, bool has_lids, struct shim_completion *batch, int count);
int shim_drain(struct ibv_comp_channel *channel);

struct shim_event {
	enum ibv_event_type kind;
	uint32_t subject; // a port's number or a queue pair's
};

int shim_next_event(struct ibv_context *context, struct shim_event *out);
int shim_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *out);
struct ibv_mr *shim_register(struct ibv_pd *pd, void *memory, size_t length);

// Binds id to an interface and starts to join a group through it.
int shim_join(struct rdma_cm_id *id, uint32_t ifindex, const uint8_t *link_local, const uint8_t *mgid, bool send_only);
int shim_leave(struct rdma_cm_id *id, const uint8_t *mgid);
