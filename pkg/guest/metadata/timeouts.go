package metadata

import (
	"context"
	"net/http"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/guest"
)

// timedReply is the answer to one request. It times whichever side is being waited for.
type timedReply struct {
	http.ResponseWriter
	timeouts guest.MetadataTimeouts
	// serverTimer cancels the request's context.
	serverTimer *time.Timer
}

// newTimedReply starts the time for the request's body. The context ends with the cause context.DeadlineExceeded when
// the server's side has been silent for too long.
func newTimedReply(ctx context.Context, w http.ResponseWriter, timeouts guest.MetadataTimeouts) (context.Context, *timedReply, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	reply := &timedReply{ResponseWriter: w, timeouts: timeouts}
	reply.serverTimer = panics.AfterFunc(timeouts.Server, "a metadata timeout", func() { cancel(context.DeadlineExceeded) })
	reply.serverTimer.Stop()
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(timeouts.Client))
	return ctx, reply, func() {
		reply.awaitClient() // for what is still in the buffer
		cancel(nil)
	}
}

func (r *timedReply) Unwrap() http.ResponseWriter { return r.ResponseWriter }

func (r *timedReply) requestRead() {
	_ = http.NewResponseController(r).SetReadDeadline(time.Time{})
}

func (r *timedReply) awaitServer() { r.serverTimer.Reset(r.timeouts.Server) }

func (r *timedReply) awaitClient() {
	r.serverTimer.Stop()
	_ = http.NewResponseController(r).SetWriteDeadline(time.Now().Add(r.timeouts.Client))
}

func (r *timedReply) Write(part []byte) (int, error) {
	r.awaitClient()
	defer r.awaitServer()
	return r.ResponseWriter.Write(part)
}
