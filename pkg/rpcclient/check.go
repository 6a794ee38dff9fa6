package rpcclient

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"netagent/internal/panics"
)

// listedBrokers returns the hosts in the order of transport_url. Run may be shuffling c.brokers.
func (c *Client) listedBrokers() []broker {
	options := c.options
	brokers, _, _ := options.parseTransportURL()
	return brokers
}

// Probe logs in to each host of the transport_url once, and declares and consumes nothing. It returns the outcome
// by host and port, with nil for a login that worked.
func (c *Client) Probe(ctx context.Context) map[string]error {
	brokers := c.listedBrokers()
	outcomes := make([]error, len(brokers))
	var group sync.WaitGroup
	for i, host := range brokers {
		group.Go(func() {
			outcomes[i] = panics.Catch(func() error {
				link, err := dial(ctx, &c.options, host)
				if err == nil {
					link.close(func() {})
				}
				return err
			})
		})
	}
	group.Wait()
	byHost := make(map[string]error)
	for i, host := range brokers {
		byHost[host.String()] = errors.Join(byHost[host.String()], outcomes[i])
	}
	return byHost
}

// CheckQueues tells whether the broker takes the kinds of queue that the options ask for. It declares and deletes
// queues of its own on the first host that lets it log in, and touches no other.
func (c *Client) CheckQueues(ctx context.Context) (err error) {
	for _, host := range c.listedBrokers() {
		err = c.checkQueuesOn(ctx, host)
		if _, login := errors.AsType[*stageError](err); !login {
			break
		}
	}
	return err
}

func (c *Client) checkQueuesOn(ctx context.Context, host broker) error {
	o := &c.options
	side := c.newSideLink(ctx, host)
	defer side.close()
	shared := o.sharedQueue("netagent_check_" + newID())
	shared.arguments["x-expires"] = o.TransientQueueTTL.Milliseconds() // in case the check is cut short
	for _, q := range []queue{shared, o.privateQueue("reply_" + newID())} {
		if err := side.queue(q); err != nil {
			return err
		}
		if err := side.delete(q.name); err != nil {
			return fmt.Errorf("delete %s: %w", q.name, err)
		}
	}
	return nil
}
