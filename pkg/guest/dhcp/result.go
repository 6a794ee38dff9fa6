package dhcp

// result is how a request ended. It names a counter.
type result string

const (
	offered    result = "offer"
	acked      result = "ack"
	nacked     result = "nak"
	advertised result = "advertise"
	replied    result = "reply"
	notOnLink  result = "not_on_link"

	informed      result = "inform"
	released      result = "release"
	declined      result = "decline"
	unknownClient result = "unknown_client"
	notLocal      result = "not_local"
	noAddress     result = "no_address"
	otherServer   result = "other_server"
	unconfirmed   result = "unconfirmed"
	ignored       result = "ignored"
	malformed     result = "malformed"
	rateLimited   result = "rate_limited"
	sendFailed    result = "send_failed"
)

var (
	results4      = []result{offered, acked, nacked}
	results6      = []result{advertised, replied, notOnLink}
	sharedResults = []result{
		informed, released, declined, unknownClient, notLocal, noAddress, otherServer, unconfirmed, ignored, malformed,
		rateLimited, sendFailed,
	}
)

// meanings end the sentences of an explanation.
var meanings = map[result]struct {
	text string
	good bool
}{
	offered:       {"an OFFER", true},
	acked:         {"an ACK", true},
	nacked:        {"a NAK, as the address that it asked for is not its port's", false},
	advertised:    {"an ADVERTISE", true},
	replied:       {"a REPLY", true},
	notOnLink:     {"NotOnLink, as its address is not its port's", false},
	informed:      {"its options", true},
	released:      {"no lease, as it gave its address back", true},
	declined:      {"no lease, as it declined its address: another machine uses it", false},
	unknownClient: {"no answer, as no guest's port has its MAC or client id", false},
	notLocal:      {"no answer from here, as its port is not plugged on this host", true},
	noAddress:     {"no answer, as its port has no address on a subnet that is served here", false},
	otherServer:   {"no answer from here, as it chose another server", true},
	unconfirmed:   {"no answer, as its address is not the one in the saved state, which Neutron has not yet confirmed", false},
	ignored:       {"no answer, as the protocol has none for such a request", false},
	malformed:     {"no answer, as the request was malformed", false},
	rateLimited:   {"no answer, as its network is over a rate limit", false},
	sendFailed:    {"no answer, as the kernel refused to send it", false},
}
