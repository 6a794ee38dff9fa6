package dhcp

import (
	"context"
	"errors"
	"log/slog"
	"testing"

	"netagent/pkg/dhcp/store"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// narrowBroker loses each answer that has more than limit ports.
type narrowBroker struct {
	*fakeServer
	limit    int
	disabled bool
	outage   error
	// missed calls for all networks are lost in an outage that then ends.
	missed int
}

func (b *narrowBroker) ActiveNetworks(ctx context.Context) (answer neutron.Batch[neutron.Network], err error) {
	if b.disabled {
		return answer, nil
	}
	answer, err = b.fakeServer.ActiveNetworks(ctx)
	if b.missed--; len(b.ports) > b.limit || b.outage != nil || b.missed >= 0 {
		return neutron.Batch[neutron.Network]{}, neutron.ErrTimeout
	}
	return answer, err
}

func (b *narrowBroker) Network(ctx context.Context, id neutron.ID) (neutron.Network, error) {
	network, err := b.fakeServer.Network(ctx, id)
	if len(network.Ports) > b.limit {
		return neutron.Network{}, neutron.ErrTimeout
	}
	return network, err
}

func (b *narrowBroker) AgentEnabled(context.Context) (bool, error) { return !b.disabled, b.outage }

func (b *narrowBroker) ScheduledNetworks(context.Context) (ids []neutron.ID, _ error) {
	for id := range b.networks {
		ids = append(ids, id)
	}
	return ids, nil
}

func (b *narrowBroker) NetworkInPieces(_ context.Context, id neutron.ID) (neutron.Network, error) {
	return b.describe(id), nil
}

// syncBy is a full sync with its fetches.
func syncBy(t *testing.T, s *source) error {
	began := s.store.Now()
	answer, err := s.activeNetworks(t.Context())
	if err != nil {
		return err
	}
	ids, _ := s.store.MergeSync(answer, began, nil)
	for _, id := range ids {
		if v := s.store.View(id); v.Scheduled && v.Outdated {
			began := s.store.Now()
			network, err := s.network(t.Context(), id)
			check(t, err)
			s.store.Merge(network, began)
		}
	}
	return nil
}

func TestAnOutageThatEndsIsNotTakenForALostAnswer(t *testing.T) {
	broker, network := &narrowBroker{fakeServer: newFakeServer(), limit: 10, missed: 1}, newNetwork("10.0.0.0/16")
	broker.put(network, newPort(network))
	answer, err := newSource(Options{Server: broker, Logger: slog.New(slog.DiscardHandler)}, store.New()).activeNetworks(t.Context())
	check(t, err)
	equal(t, "the networks that came whole", len(answer.Items), 1)
}

func TestAnAnswerThatIsTooLargeIsGivenUp(t *testing.T) {
	for name, test := range map[string]struct{ ports, limit, wholeCalls, fetches, afterRestart int }{
		"a small host":   {ports: 10, limit: 10, wholeCalls: 2, afterRestart: 1},
		"a narrow limit": {ports: fewPorts + 1, limit: fewPorts, wholeCalls: 2, fetches: 1, afterRestart: 2},
		"a large host":   {ports: maxPortsAtOnce + 1, limit: maxPortsAtOnce, wholeCalls: 2, fetches: 1},
	} {
		t.Run(name, func(t *testing.T) {
			broker, network := &narrowBroker{fakeServer: newFakeServer(), limit: test.limit}, newNetwork("10.0.0.0/16")
			for range test.ports {
				broker.put(network, newPort(network))
			}
			options := Options{Server: broker, Logger: slog.New(slog.DiscardHandler)}
			s := newSource(options, store.New())
			check(t, errors.Join(syncBy(t, s), syncBy(t, s)))
			equal(t, "the ports", s.store.PortCount(network.ID), test.ports)
			equal(t, "the calls for all networks", broker.count("sync"), test.wholeCalls)
			equal(t, "the calls for one", broker.count("fetch"), test.fetches)

			saved, _ := s.store.Saved(network.ID)
			s = newSource(options, store.New())
			s.store.Restore(*saved)
			check(t, syncBy(t, s))
			equal(t, "the calls after a restart", broker.count("sync")-test.wholeCalls, test.afterRestart)

			broker.outage = neutron.ErrTimeout
			equal(t, "the error in an outage", syncBy(t, s), neutron.ErrTimeout)
			equal(t, "the ports in an outage", s.store.PortCount(network.ID), test.ports)

			broker.outage, broker.disabled = nil, true
			check(t, syncBy(t, s))
			equal(t, "a disabled agent's networks", len(s.store.ScheduledIDs()), 0)
		})
	}
}

func TestAForecastTakesALargeNetworkInPieces(t *testing.T) {
	r := newRig(t, Native)
	network := newNetwork("10.0.1.0/24")
	r.server.put(network, newPort(network))
	r.start()
	r.settle()
	r.stop()
	options := r.options()
	options.Server = &narrowBroker{fakeServer: r.server, limit: 1}
	forecasts, err := Forecast(t.Context(), options, r.server)
	if err != nil || len(forecasts) != 1 || forecasts[0].Fate != inspect.Adopt {
		t.Error(forecasts, err)
	}
}
