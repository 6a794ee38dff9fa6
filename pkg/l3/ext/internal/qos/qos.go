// Package qos holds what the two QoS extensions share.
package qos

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"netagent/pkg/l3/ext"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Server is what the extensions ask of Neutron.
type Server interface {
	// QoSPolicy returns a policy, or ErrNotFound.
	QoSPolicy(ctx context.Context, id neutron.ID) (neutron.QoSPolicy, error)
}

// Fetch asks once for each policy, and gives it to the routers that use it. One that was deleted meanwhile limits nothing.
func Fetch(ctx context.Context, server Server, users map[neutron.ID][]ext.Objects) error {
	for id, routers := range users {
		if id == "" {
			continue
		}
		policy, err := server.QoSPolicy(ctx, id)
		if errors.Is(err, neutron.ErrNotFound) {
			policy = neutron.QoSPolicy{ID: id}
		} else if err != nil {
			return fmt.Errorf("QoS policy %s: %w", id, err)
		}
		for _, objects := range routers {
			objects[id] = policy
		}
	}
	return nil
}

// Limit has a link apply a policy to the traffic of an address.
func Limit(link *spec.Link, address netip.Addr, policy neutron.QoSPolicy) {
	add := func(limit neutron.BandwidthLimit, inbound bool) {
		if limit.MaxKbps > 0 {
			link.Limits = append(link.Limits,
				spec.RateLimit{Address: address, Inbound: inbound, Kbps: limit.MaxKbps, BurstKbit: limit.MaxBurstKbit})
		}
	}
	add(policy.Ingress, true)
	add(policy.Egress, false)
}
