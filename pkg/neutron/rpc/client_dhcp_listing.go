package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"netagent/internal/panics"
	"netagent/internal/wait"
	"netagent/pkg/neutron"
)

var _ neutron.PiecewiseDHCPServer = dhcpClient{}

const (
	// noSubnet is in no database, since the server makes only random UUIDs.
	noSubnet     = neutron.ID("00000000-0000-0000-0000-000000000000")
	probeName    = "netagent-listing"
	probesAtOnce = 4
)

// listingMu keeps a listing from releasing the probe of another.
var listingMu sync.Mutex

func (c dhcpClient) AgentEnabled(ctx context.Context) (bool, error) {
	type wireAgent struct {
		Enabled bool `json:"admin_state_up"`
	}
	agents, err := pullAll[wireAgent](ctx, c.caller, agentType, arguments{"host": c.host, "agent_type": "DHCP agent"})
	return slices.Contains(agents, wireAgent{Enabled: true}), err
}

// ScheduledNetworks asks about each network of the cloud, since no call lists a host's networks without their ports.
//
// The one call that tells is update_dhcp_port. Given a port in reserve, it refuses a network that is not scheduled to the
// host. For one that is, it goes on to the update, which fails over a subnet that does not exist, and so changes nothing.
func (c dhcpClient) ScheduledNetworks(ctx context.Context) ([]neutron.ID, error) {
	listingMu.Lock()
	defer listingMu.Unlock()
	networks, err := c.upNetworks(ctx)
	if err != nil || len(networks) == 0 {
		return nil, err
	}
	probe, err := c.reserveProbe(ctx, networks)
	if err != nil {
		return nil, fmt.Errorf("reserve a port to ask with: %w", err)
	}
	scheduled, err := c.probeAll(ctx, probe, networks)
	lasting, cancel := wait.WithGrace(ctx)
	defer cancel()
	if err := errors.Join(err, c.releaseProbe(lasting, probe)); err != nil {
		return nil, err
	}
	return scheduled, nil
}

func (c dhcpClient) upNetworks(ctx context.Context) (ids []neutron.ID, _ error) {
	const method = "get_networks"
	result, err := c.call(ctx, pluginTopic, method, "1.7", arguments{
		"filters": arguments{"admin_state_up": []bool{true}}, "fields": []string{"id"},
	})
	if err != nil {
		return nil, inconclusive(err)
	}
	networks, err := decodeList[resource](result)
	for _, network := range networks {
		ids = append(ids, network.ID)
	}
	return ids, badAnswer(method, errors.Join(err, checkIDs(ids...)))
}

func (c dhcpClient) reservedPorts(ctx context.Context) ([]neutron.Port, error) {
	return metadataClient(c).Ports(ctx, neutron.PortFilter{DeviceID: neutron.ReservedDHCPPort, DeviceOwners: []string{neutron.OwnerDHCP}})
}

// isProbe tells the port that a listing asks with from other reserved ones. No tenant can make a port without a project.
func isProbe(p neutron.Port) bool {
	return p.ProjectID == "" && p.Name == probeName &&
		!slices.ContainsFunc(p.FixedIPs, func(ip neutron.FixedIP) bool { return ip.Address.Is4() })
}

func holdsRealReserve(reserved []neutron.Port, network neutron.ID) bool {
	return slices.ContainsFunc(reserved, func(p neutron.Port) bool { return p.NetworkID == network && !isProbe(p) })
}

// reserveProbe returns a port in reserve that has no address, so that no guest ever hears of it.
func (c dhcpClient) reserveProbe(ctx context.Context, networks []neutron.ID) (neutron.Port, error) {
	reserved, err := c.reservedPorts(ctx)
	if err != nil {
		return neutron.Port{}, err
	}
	// A listing that was cut short has left one.
	if at := slices.IndexFunc(reserved, isProbe); at >= 0 {
		return reserved[at], nil
	}
	network, err := c.networkForProbe(ctx, networks, reserved)
	if err != nil {
		return neutron.Port{}, err
	}
	return c.portCall(ctx, "create_dhcp_port", arguments{"host": c.host, "port": arguments{"port": arguments{
		"network_id": network, "device_id": neutron.ReservedDHCPPort, "fixed_ips": []neutron.FixedIP{},
		"name": probeName, "admin_state_up": true, "project_id": "",
	}}})
}

// networkForProbe avoids those with a reserved port, which a release would take too, and those whose ports all get an
// address from SLAAC.
func (c dhcpClient) networkForProbe(ctx context.Context, networks []neutron.ID, reserved []neutron.Port) (neutron.ID, error) {
	for _, id := range networks {
		if holdsRealReserve(reserved, id) {
			continue
		}
		subnets, err := pullAll[wireSubnetObject](ctx, c.caller, subnetType, arguments{"network_id": id})
		if err != nil || !slices.ContainsFunc(subnets, wireSubnetObject.AutoAddressed) {
			return id, err
		}
	}
	return networks[0], nil
}

func (c dhcpClient) probeAll(ctx context.Context, probe neutron.Port, networks []neutron.ID) (scheduled []neutron.ID, _ error) {
	var mu sync.Mutex
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(probesAtOnce)
	for _, id := range networks {
		group.Go(func() error {
			return panics.Catch(func() error {
				_, err := c.UpdateDHCPPort(ctx, probe.ID, neutron.DHCPPortRequest{NetworkID: id, FixedIPs: []neutron.FixedIP{{SubnetID: noSubnet}}})
				switch {
				case errors.Is(err, neutron.ErrNotScheduled):
					return nil
				case !errors.Is(err, neutron.ErrNotFound):
					return cmp.Or(err, errors.New("update_dhcp_port has taken a subnet that does not exist"))
				}
				mu.Lock()
				defer mu.Unlock()
				scheduled = append(scheduled, id)
				return nil
			})
		})
	}
	err := group.Wait()
	return scheduled, err
}

// releaseProbe fails if the probe is no longer in reserve: the server then answers as for a network that is scheduled.
func (c dhcpClient) releaseProbe(ctx context.Context, probe neutron.Port) error {
	reserved, err := c.reservedPorts(ctx)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(reserved, func(p neutron.Port) bool { return p.ID == probe.ID }) {
		return errors.New("the port that was reserved to ask with has been taken meanwhile")
	}
	if holdsRealReserve(reserved, probe.NetworkID) {
		return nil // guests know that address, so the probe waits for the next listing
	}
	return c.ReleaseDHCPPort(ctx, probe.NetworkID, neutron.ReservedDHCPPort)
}
