package metadata

import (
	"cmp"
	"context"
	"net"
	"net/http"
	"time"

	"netagent/internal/panics"
	"netagent/pkg/guest"
)

// DefaultTimeouts are Neutron's, except that Server is the time that the stock metadata agent gives Nova.
var DefaultTimeouts = guest.MetadataTimeouts{Connect: 30 * time.Second, Client: 32 * time.Second, Server: time.Minute, HTTPRequest: 30 * time.Second}

func withDefaults(t guest.MetadataTimeouts) guest.MetadataTimeouts {
	return guest.MetadataTimeouts{
		Connect:     cmp.Or(t.Connect, DefaultTimeouts.Connect),
		Client:      cmp.Or(t.Client, DefaultTimeouts.Client),
		Server:      cmp.Or(t.Server, DefaultTimeouts.Server),
		HTTPRequest: cmp.Or(t.HTTPRequest, DefaultTimeouts.HTTPRequest),
	}
}

type connectTimeoutKey struct{}

type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// guarded holds a dial to the Connect of the request that needs it. A transport dials in a goroutine of its own, which
// keeps the values of the request's context, but not its deadline, and recovers no panic.
func guarded(dial dialFunc) dialFunc {
	return func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		timeout, _ := ctx.Value(connectTimeoutKey{}).(time.Duration)
		ctx, cancel := context.WithTimeout(ctx, cmp.Or(timeout, DefaultTimeouts.Connect))
		defer cancel()
		err = panics.Catch(func() (err error) {
			conn, err = dial(ctx, network, address)
			return err
		})
		return conn, err
	}
}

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
	ctx, cancel := context.WithCancelCause(context.WithValue(ctx, connectTimeoutKey{}, timeouts.Connect))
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
