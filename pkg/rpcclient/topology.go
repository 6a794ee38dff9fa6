package rpcclient

import (
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

type queue struct {
	name                string
	durable, autoDelete bool
	arguments           amqp.Table
}

// sharedQueue is a queue that stock servers and agents declare too, so it must be just like theirs.
func (o *Options) sharedQueue(name string) queue {
	return queue{
		name: name, durable: o.DurableQueues || o.QuorumQueues, autoDelete: o.AutoDelete,
		arguments: o.queueArguments(o.QuorumQueues),
	}
}

// privateQueue is a queue of one connection. It outlives the connection, since a server that misses a reply queue
// ties up a thread for a minute.
func (o *Options) privateQueue(name string) queue {
	arguments := o.queueArguments(o.TransientQuorumQueues)
	arguments["x-expires"] = o.TransientQueueTTL.Milliseconds()
	return queue{name: name, durable: o.TransientQuorumQueues, arguments: arguments}
}

// listenerQueue is a private queue that the server casts to. Where its kind allows, it goes with its consumer, so that
// none fills up after a crash.
func (o *Options) listenerQueue(name string) queue {
	private := o.privateQueue(name)
	private.autoDelete = !o.TransientQuorumQueues
	return private
}

func (o *Options) stream(name string) queue {
	return queue{name: name, durable: true, arguments: amqp.Table{
		"x-queue-type": "stream", "x-max-age": fmt.Sprintf("%ds", o.TransientQueueTTL/time.Second),
	}}
}

func (o *Options) queueArguments(quorum bool) amqp.Table {
	arguments := amqp.Table{}
	if o.HAQueues {
		arguments["x-ha-policy"] = "all"
	}
	if quorum {
		arguments["x-queue-type"] = "quorum"
		for name, value := range map[string]int{
			"x-delivery-limit":       o.QuorumDeliveryLimit,
			"x-max-in-memory-length": o.QuorumMaxMemoryLength,
			"x-max-in-memory-bytes":  o.QuorumMaxMemoryBytes,
		} {
			if value != 0 {
				arguments[name] = int64(value)
			}
		}
	}
	return arguments
}
