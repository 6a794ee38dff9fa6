// Package rpc speaks to neutron-server: calls, notices and state reports. It validates all that it decodes.
package rpc

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

// The topics that neutron-server listens on.
const (
	pluginTopic  = "q-plugin"
	l3Topic      = "q-l3-plugin"
	reportsTopic = "q-reports-plugin"
)

// arguments are a call's keyword arguments.
type arguments map[string]any

// Transport carries a call to the server, as [rpcclient.Client] does.
type Transport interface {
	Call(context.Context, rpcclient.Request) (json.RawMessage, error)
}

// caller makes one host's calls.
type caller struct {
	client Transport
	host   string
	*decoder
}

func newCaller(client Transport, host string, log *slog.Logger) caller {
	return caller{client: client, host: host, decoder: newDecoder(log)}
}

func (c caller) call(ctx context.Context, topic, method, version string, args arguments) (json.RawMessage, error) {
	result, err := c.client.Call(ctx, rpcclient.Request{
		Target: rpcclient.Target{Topic: topic}, Method: method, Version: version, Args: args,
	})
	return result, classify(err)
}

// bulkPull asks for the versioned objects that match a filter.
func (c caller) bulkPull(ctx context.Context, kind objectType, filter arguments) (json.RawMessage, error) {
	return c.call(ctx, pluginTopic, "bulk_pull", "1.1", arguments{"resource_type": kind.name, "version": kind.version, "filter_kwargs": filter})
}

// tell makes a call whose result means nothing.
func (c caller) tell(ctx context.Context, topic, method, version string, args arguments) error {
	_, err := c.call(ctx, topic, method, version, args)
	return err
}

// classified is an error that also matches one of this package's errors, and keeps its own words.
type classified struct {
	error
	kind error
}

func (e classified) Unwrap() []error { return []error{e.error, e.kind} }

func classify(err error) error {
	remote, raised := errors.AsType[*rpcclient.RemoteError](err)
	switch {
	case errors.Is(err, rpcclient.ErrTimeout):
		return classified{err, neutron.ErrTimeout}
	case !raised:
		return err
	}
	// An exception that has crossed RPC before has this suffix.
	switch strings.TrimSuffix(remote.Class, "_Remote") {
	case "NoSuchMethod", "UnsupportedVersion", "CallbackNotFound":
		return classified{err, neutron.ErrUnsupported}
	case "NetworkNotFound", "SubnetNotFound", "PortNotFound", "RouterNotFound", "QosPolicyNotFound":
		return classified{err, neutron.ErrNotFound}
	}
	// Not AgentNotFoundByTypeHost: an agent that the server has forgotten must not take its routers for deleted.
	return classified{err, neutron.ErrRefused}
}

// IsOutage reports whether a call failed because the server was out of reach. Any other error says something about
// what was asked for.
func IsOutage(err error) bool {
	outages := []error{neutron.ErrTimeout, rpcclient.ErrUnavailable, rpcclient.ErrNoRoute, context.Canceled, context.DeadlineExceeded}
	return slices.ContainsFunc(outages, func(outage error) bool { return errors.Is(err, outage) })
}

// inconclusive is for calls that touch many resources. An exception about one of them does not say that the rest are gone.
func inconclusive(err error) error {
	if raised, ok := errors.AsType[classified](err); ok && errors.Is(raised.kind, neutron.ErrNotFound) {
		return classified{raised.error, neutron.ErrRefused}
	}
	return err
}

func isNull(text json.RawMessage) bool { return len(text) == 0 || string(text) == "null" }

// badAnswer names the call whose answer could not be used. It passes nil through.
func badAnswer(method string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("bad answer to %s: %w", method, err)
}

func orDiscard(log *slog.Logger) *slog.Logger { return cmp.Or(log, slog.New(slog.DiscardHandler)) }
