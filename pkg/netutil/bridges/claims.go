package bridges

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"netagent/internal/addr"
	"netagent/internal/nlattr"
	"netagent/internal/panics"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/probe"
)

// maxProbes bounds the sockets and threads of the questions that are open at once.
const maxProbes = 128

// Claim is an address that a port of ours is to take on a bridge that leads to other machines.
type Claim struct {
	Bridge string
	// Named is as for a Network.
	Named   bool
	Address netip.Addr
	// Guest is the MAC of the guest that is to have the address, if it is not for a port of ours.
	Guest [6]byte
}

// Verdict says whether an address may be taken.
type Verdict int

// The verdicts.
const (
	Free Verdict = iota
	// Held addresses are another machine's.
	Held
	// Unasked addresses must wait, since their link is not ready for the question.
	Unasked
)

// standing is what is known of a claim.
type standing struct {
	Verdict
	// proven is set once the address was found free, or at work, on a link to other machines. It is then never given up.
	proven bool
	// asked is set once a question was sent there.
	asked bool
	// holder is whoever else has the address.
	holder string
}

// Claims finds out, and remembers, which addresses other machines hold. It is safe for concurrent use.
type Claims struct {
	log *slog.Logger
	// askMu is held while questions are out.
	askMu sync.Mutex
	mu    sync.Mutex
	known map[Claim]standing
}

// NewClaims knows of none yet.
func NewClaims(log *slog.Logger) *Claims { return &Claims{log: log, known: map[Claim]standing{}} }

// Vet judges the claims that are new, and returns those that are not free. An address that a port of ours has already
// is free without a question, so a restart takes no time and moves nothing. Otherwise it takes about a second.
func (c *Claims) Vet(ctx context.Context, claims []Claim) map[Claim]Verdict {
	c.askMu.Lock()
	defer c.askMu.Unlock()
	known := c.snapshot()
	fresh := map[Claim]standing{}
	for _, claim := range claims {
		if _, judged := known[claim]; !judged {
			fresh[claim] = standing{Verdict: Unasked}
		}
	}
	c.examine(ctx, fresh)
	maps.Copy(known, fresh)
	refused := map[Claim]Verdict{}
	for _, claim := range claims {
		if verdict := known[claim].Verdict; verdict != Free {
			refused[claim] = verdict
		}
	}
	return refused
}

// Retain forgets all other claims.
func (c *Claims) Retain(claims []Claim) {
	c.askMu.Lock()
	defer c.askMu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	kept := make(map[Claim]standing, len(claims))
	for _, claim := range claims {
		if known, judged := c.known[claim]; judged {
			kept[claim] = known
		}
	}
	c.known = kept
}

// Recheck asks again for what is held or was never asked for, and reports whether a verdict has changed.
func (c *Claims) Recheck(ctx context.Context) (changed bool) {
	c.askMu.Lock()
	defer c.askMu.Unlock()
	before := c.snapshot()
	maps.DeleteFunc(before, func(_ Claim, s standing) bool { return s.proven && s.asked && s.holder == "" })
	after := maps.Clone(before)
	c.examine(ctx, after)
	return !maps.EqualFunc(before, after, func(a, b standing) bool { return a.Verdict == b.Verdict })
}

// Problems describes, in order, each address that is not taken or has two holders.
func (c *Claims) Problems() (problems []string) {
	for claim, s := range c.snapshot() {
		if text := s.describe(claim); text != "" {
			problems = append(problems, text)
		}
	}
	slices.Sort(problems)
	return slices.Compact(problems)
}

func (s standing) describe(claim Claim) string {
	switch {
	case s.Verdict == Held:
		return fmt.Sprintf("%s on %s is held by %s, so netagent does not take it", claim.Address, claim.Bridge, s.holder)
	case s.Verdict == Unasked:
		return fmt.Sprintf("netagent takes no new address on %s until it can ask there who holds it", claim.Bridge)
	case s.holder != "":
		return fmt.Sprintf("%s on %s is netagent's, and %s answers for it too", claim.Address, claim.Bridge, s.holder)
	}
	return ""
}

func (c *Claims) snapshot() map[Claim]standing {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.known)
}

// examine brings the standings up to date, and records them. What cannot be examined stays as it is.
func (c *Claims) examine(ctx context.Context, claims map[Claim]standing) {
	if len(claims) == 0 {
		return
	}
	if err := examine(ctx, claims); err != nil && ctx.Err() == nil {
		c.log.Warn("cannot ask who holds an address", "error", err)
	}
	known := c.snapshot()
	for claim, s := range claims {
		if s.holder != "" && s.holder != known[claim].holder {
			c.log.Warn(s.describe(claim))
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.Copy(c.known, claims)
}

// question is one probe, and its answer.
type question struct {
	Claim
	bridge  netlink.Link
	wired   bool
	holders [][6]byte
	err     error
}

func examine(ctx context.Context, claims map[Claim]standing) error {
	bridges, reaches := map[string]netlink.Link{}, map[string]reach{}
	open := false
	for claim, s := range claims {
		if _, read := reaches[claim.Bridge]; !read {
			bridge, err := namespace.LinkByName(new(netlink.Handle), claim.Bridge)
			if err != nil {
				return err
			}
			bridges[claim.Bridge], reaches[claim.Bridge] = bridge, readReach(bridge, claim.Named)
		}
		open = open || s.Verdict != Free || reaches[claim.Bridge] == wired
	}
	if !open { // A bridge without a NIC comes here after each change to the host.
		return nil
	}
	host, err := readView()
	if err != nil {
		return err
	}
	ours := sync.OnceValue(func() map[placedAddress][6]byte { return ownAddresses(host) })
	var questions []*question
	for claim, s := range claims {
		link := reaches[claim.Bridge]
		isOurs := func() bool { return ours()[claim.placed()] != [6]byte{} }
		switch {
		case s.Verdict == Free && link != wired:
		case s.Verdict == Unasked && isOurs():
			claims[claim] = standing{proven: link == wired}
		case s.Verdict != Free && host.holds(claim.Address):
			claims[claim] = standing{Verdict: Held, holder: "this host"}
		case link == notReady:
		case link == empty:
			claims[claim] = standing{}
		default:
			questions = append(questions, &question{Claim: claim, bridge: bridges[claim.Bridge], wired: link == wired})
		}
	}
	if len(questions) == 0 {
		return nil
	}
	var group errgroup.Group
	group.SetLimit(maxProbes)
	for _, q := range questions {
		group.Go(func() error {
			q.err = panics.Catch(func() (err error) {
				q.holders, err = probe.AskFromHost(ctx, q.bridge, q.Address)
				return err
			})
			return q.err
		})
	}
	err = group.Wait()
	// Another role's process may have taken an address for us meanwhile.
	host, viewErr := readView()
	if viewErr != nil {
		return errors.Join(err, viewErr)
	}
	taken := ownAddresses(host)
	for _, q := range questions {
		if q.err == nil {
			claims[q.Claim] = q.judge(claims[q.Claim], taken[q.placed()])
		}
	}
	return err
}

// judge takes the MAC of our port that has the address, if one has. Without such a port even our own MAC is a
// stranger's: another host with a router of the same name has it too.
func (q *question) judge(former standing, own [6]byte) standing {
	others := slices.DeleteFunc(q.holders, func(mac [6]byte) bool { return mac == own || mac == q.Guest })
	if len(others) == 0 {
		return standing{proven: q.wired, asked: true}
	}
	next := standing{Verdict: Held, proven: former.proven, asked: true, holder: addr.Hardware(others[0]).String()}
	if former.proven {
		next.Verdict = Free
	}
	return next
}

func (v *view) holds(address netip.Addr) bool {
	for _, addresses := range v.addresses {
		if slices.ContainsFunc(addresses, func(held netlink.Addr) bool { return addr.FromIP(held.IP) == address }) {
			return true
		}
	}
	return false
}

// reach is whom a question on a bridge would get to.
type reach int

const (
	// empty bridges have no port but ours. Their uplink may be joined later.
	empty reach = iota
	// notReady bridges have a port that is down, or that STP still holds back.
	notReady
	// guestsOnly bridges lead to virtual machines alone.
	guestsOnly
	wired
)

func readReach(bridge netlink.Link, named bool) (found reach) {
	if !isBridge(bridge) || !namespace.IsUp(bridge) {
		if named {
			return notReady
		}
		return empty
	}
	ports, err := dumpPorts(bridge)
	if err != nil {
		return notReady
	}
	for _, message := range ports {
		port, err := netlink.LinkDeserialize(nil, message)
		if err != nil || isOwnPort(port) {
			continue
		}
		const stateForwarding = 3 // BR_STATE_FORWARDING, which the library does not tell
		state := nlattr.Find(message[unix.SizeofIfInfomsg:], unix.IFLA_LINKINFO, unix.IFLA_INFO_SLAVE_DATA, unix.IFLA_BRPORT_STATE)
		forwards, guest := len(state) == 1 && state[0] == stateForwarding, port.Type() == "tuntap"
		switch {
		case forwards && !guest:
			found = wired
		case forwards:
			found = max(found, guestsOnly)
		case !guest:
			found = max(found, notReady)
		}
	}
	return found
}

type placedAddress struct {
	bridge  string
	address netip.Addr
}

func (c Claim) placed() placedAddress { return placedAddress{c.Bridge, c.Address} }

// ownAddresses finds the addresses of our ports that are on a bridge, each with its port's MAC.
func ownAddresses(host *view) map[placedAddress][6]byte {
	own := map[placedAddress][6]byte{}
	names, _ := namespace.List()
	for _, name := range names {
		kernel, err := namespace.Netlink(name)
		if err != nil {
			continue // its addresses are asked for like any other
		}
		links, _ := namespace.Links(kernel)
		addresses, _ := namespace.Addresses(kernel)
		kernel.Close()
		for _, link := range links {
			device := link.Attrs()
			outer := host.byIndex[device.ParentIndex]
			if outer == nil || outer.Attrs().ParentIndex != device.Index {
				continue
			}
			bridge := host.byIndex[outer.Attrs().MasterIndex]
			if suffix, ours := strings.CutPrefix(outer.Attrs().Name, "tap"); !ours || bridge == nil || !strings.HasSuffix(device.Name, suffix) {
				continue
			}
			for _, address := range addresses {
				if address.LinkIndex == device.Index {
					own[placedAddress{bridge.Attrs().Name, addr.FromIP(address.IP)}] = addr.MAC(device.HardwareAddr)
				}
			}
		}
	}
	return own
}
