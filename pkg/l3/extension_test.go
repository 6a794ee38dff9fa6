package l3

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/inspect"
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ext/all"
	"netagent/pkg/l3/plan"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// The toy extension blocks sources at the gateway. Down to toyList, this is what its folder would hold.

type block struct {
	ID, RouterID neutron.ID
	Source       netip.Prefix
}

func (b block) ObjectID() neutron.ID { return b.ID }

type blockServer interface {
	Blocks(ctx context.Context, routers []neutron.ID) ([]block, error)
}

type blocklist struct{ server blockServer }

func newBlocklist(server blockServer) ext.Extension { return blocklist{server} }

func (e blocklist) Fetch(ctx context.Context, _ []*neutron.Router, into map[neutron.ID]ext.Objects) error {
	return ext.Pull(ctx, e.server.Blocks, into, func(b block) neutron.ID { return b.RouterID })
}

func (blocklist) AddTo(to *plan.Router, _ *neutron.Router, objects ext.Objects) {
	if to.GatewayNS == nil {
		return
	}
	for _, b := range ext.OfType[block](objects) {
		rule := plan.Rule(spec.Filter, "FORWARD", spec.Match{In: to.GatewayDevice, Source: b.Source}, spec.Drop{})
		to.GatewayNS.Firewall.IPv4 = append(to.GatewayNS.Firewall.IPv4, rule)
	}
}

var toyList = append(all.Extensions(extensionSettings), ext.Named("blocklist", newBlocklist))

type cloudWithBlocks struct {
	*cloud
	blocks []block
}

func (c *cloudWithBlocks) Blocks(_ context.Context, routers []neutron.ID) (blocks []block, err error) {
	for _, b := range locked(c.cloud, func() []block { return c.blocks }) {
		if !slices.Contains(routers, b.RouterID) {
			continue
		}
		if !b.Source.IsValid() {
			return nil, errors.New("a block has no source")
		}
		blocks = append(blocks, b)
	}
	return blocks, nil
}

func TestAnExtensionIsRefusedByAServerWithoutItsCalls(t *testing.T) {
	if _, err := toyList.Enable([]string{"blocklist"}, newCloud()); err == nil {
		t.Error("it is enabled")
	}
}

func TestANewExtensionNeedsNoChangeToTheRole(t *testing.T) {
	first := block{id(701), id(1), prefix("198.51.100.1/32")}
	second := block{id(702), id(2), prefix("198.51.100.2/32")}
	server := &cloudWithBlocks{newCloud(plainRouter(1), plainRouter(2)), []block{first}}
	options := newOptions(t, server.cloud)
	options.Extensions = enable(t, toyList, toyList.Names(), server)
	agent, _ := start(t, options)
	applied := func(b block) func() bool {
		return succeeds(nettest.Place(plan.RouterNamespace(b.RouterID)), "iptables-save | grep -q '%s.*DROP'", b.Source)
	}
	nettest.Eventually(t, "a fetched object is applied", applied(first))

	server.change(func() { server.blocks = []block{{ID: id(703), RouterID: id(1)}, second} })
	agent.Notify(neutron.RoutersChanged{IDs: []neutron.ID{id(1), id(2)}})
	nettest.Eventually(t, "the router with an invalid object is failing", inState(agent, inspect.Failing))
	nettest.Eventually(t, "the other router has its change", applied(second))
	if !applied(first)() {
		t.Error("the router with an invalid object has lost its last plan")
	}

	agent.Notify(neutron.RouterObjectChanged{RouterID: second.RouterID, ID: second.ID})
	nettest.Eventually(t, "a pushed deletion is applied", not(applied(second)))
}

// recorder is an extension with a part outside the plan.
type recorder struct {
	blocklist
	role    ext.Role
	applied sync.Map
}

func (r *recorder) Attach(role ext.Role) { r.role = role }

func (r *recorder) Notify(notice neutron.Notice) {
	if _, touched := notice.(neutron.PortTouched); touched {
		r.role.Routers.Push(id(1), id(701), block{id(701), id(1), prefix("198.51.100.1/32")})
	}
}

func (r *recorder) Apply(_ context.Context, applied ext.Applied) ([]spec.Change, error) {
	r.applied.Store(applied.ID, len(applied.Objects))
	return nil, nil
}

func (r *recorder) Remove(_ context.Context, router neutron.ID) ([]spec.Change, error) {
	r.applied.Delete(router)
	return nil, nil
}

func (r *recorder) Services(router ext.Router) (services []inspect.Service) {
	for id := range router.Objects {
		services = append(services, inspect.Service{Kind: "block", ID: id})
	}
	return services
}

func TestAnExtensionHearsNoticesAndFollowsItsRouters(t *testing.T) {
	server := &cloudWithBlocks{cloud: newCloud(plainRouter(1))}
	extension := &recorder{blocklist: blocklist{server}}
	options := newOptions(t, server.cloud)
	list := ext.List{ext.Named("recorder", func(blockServer) ext.Extension { return extension })}
	options.Extensions = enable(t, list, list.Names(), server)
	agent, _ := start(t, options)
	appliedWith := func(objects any) func() bool {
		return func() bool {
			count, _ := extension.applied.Load(id(1))
			return count == objects
		}
	}
	nettest.Eventually(t, "the router is applied", appliedWith(0))

	server.change(func() { server.blocks = []block{{id(701), id(1), prefix("198.51.100.1/32")}} })
	agent.Notify(neutron.PortTouched{})
	nettest.Eventually(t, "what it pushed is applied", appliedWith(1))
	want := []inspect.Service{{Kind: "block", ID: id(701), RouterID: id(1)}}
	if got := agent.Status().Services; !slices.Equal(got, want) {
		t.Errorf("the status has the services %v, want %v", got, want)
	}

	server.change(func() { clear(server.routers) })
	agent.Notify(neutron.RouterRemoved{ID: id(1)})
	nettest.Eventually(t, "the router is removed", appliedWith(nil))
}
