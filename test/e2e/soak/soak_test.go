//go:build e2e

// Package soak mixes random API operations with SIGKILL of either of netagent's processes and restarts of the broker.
package soak

import (
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"netagent/test/internal/kit"
)

func TestMain(m *testing.M) { kit.Main(m, kit.Lab{Race: true}) }

func setting(t *testing.T, name string, fallback int) int {
	if os.Getenv(name) == "" {
		return fallback
	}
	value, err := strconv.Atoi(os.Getenv(name))
	if err != nil || value < 0 {
		t.Fatalf("%s=%s is no count", name, os.Getenv(name))
	}
	return value
}

func TestSoak(t *testing.T) {
	kit.BeyondStock(t)
	seed, operations, kills := setting(t, "SOAK_SEED", 1), setting(t, "SOAK_OPERATIONS", 45), setting(t, "SOAK_KILLS", 5)
	// The last processes live through a third of the run, since a kill would wipe out their leaks.
	killing := operations * 2 / 3
	if kills > killing {
		t.Fatalf("%d operations leave room for %d kills", operations, killing)
	}
	t.Logf("SOAK_SEED=%d", seed)
	random := rand.New(rand.NewPCG(uint64(seed), 0))
	killAfter := random.Perm(killing)[:kills]
	restartAfter := append(random.Perm(killing)[:operations/250], killing+random.IntN(operations-killing))

	host := kit.Begin(t, kit.Netagent, kit.Native)
	untouched := kit.NewTenant(t, kit.RouterKind{}, host, "10.99.0.0/24")
	pings := kit.Outside.Watch(t, untouched.Floating.Address)
	uncut := kit.Outside.Flow(t, untouched.Floating.Address)

	start := time.Now()
	cloud := &tenants{t: t, random: random, external: kit.External(t)}
	done := map[string]int{}
	for n := range operations {
		done[cloud.step()]++
		if kill := slices.Index(killAfter, n); kill >= 0 {
			// Somewhere in the middle of the work that the operation caused.
			time.Sleep(time.Duration(random.IntN(400)) * time.Millisecond)
			// The list is in random order, so each process gets a random half.
			if (kill+seed)%2 == 1 {
				host.Kill(t)
				host.Start(t, kit.Netagent, kit.Native)
				done["kill of the agent"]++
			} else {
				killGuestServices(t, host)
				done["kill of guest-services"]++
			}
		}
		if slices.Contains(restartAfter, n) {
			kit.Outage(t, "broker")()
		}
	}
	t.Logf("%d operations, %d kills and %d broker restarts in %s: %v",
		operations, kills, len(restartAfter), time.Since(start).Round(time.Second), done)

	// Notices keep their order, so once these have had their effect all earlier ones have arrived.
	untouched.Grow(t)
	namespaces := append(cloud.namespaces(), "qrouter-"+untouched.Router.ID, "qdhcp-"+untouched.Network.ID)
	slices.Sort(namespaces)
	warm, warmHoldings := settle(t, host, namespaces)
	pings.NoneLost(t, "the soak")
	uncut()

	reboot(t, host)
	cold, coldHoldings := settle(t, host, namespaces)
	if difference := cmp.Diff(cold, warm); difference != "" {
		t.Errorf("the host differs from what a cold start builds (-cold +soaked):\n%s", difference)
	}
	total := map[string][2]int{}
	for what, count := range warmHoldings {
		if count > coldHoldings[what] {
			t.Errorf("leak: %d of %s, and %d after a cold start", count, what, coldHoldings[what])
		}
		kind := strings.Fields(what)[0]
		total[kind] = [2]int{total[kind][0] + count, total[kind][1] + coldHoldings[what]}
	}
	t.Logf("%d namespaces equal a cold start's; soaked and cold: %v", len(namespaces), total)
}

// killGuestServices hits both processes if a hand-over is under way.
func killGuestServices(t *testing.T, host kit.Host) {
	kit.Await(t, "there is a guest-services process to kill", func() error {
		var killed bool
		for _, pid := range host.GuestServices(t) {
			if syscall.Kill(pid, syscall.SIGKILL) == nil {
				killed = true
			}
		}
		return kit.Expect(killed, true)
	})
}

// reboot takes all that netagent made off the host, and starts it again.
func reboot(t *testing.T, host kit.Host) {
	host.Stop(t)
	host.Order(t, "release")
	for _, namespace := range host.Namespaces(t) {
		host.Sh(t, `for device in $(ip netns exec %[1]s ls /sys/class/net); do ovs-vsctl --if-exists del-port $device; done
			ip netns delete %[1]s`, namespace)
	}
	host.Sh(t, `find %s -mindepth 1 -delete
		for port in $(ovs-vsctl --bare --columns=name find interface type=internal | grep -v ^br-); do ovs-vsctl del-port $port; done`,
		kit.Path(host.Name, "state"))
	host.Switch(t, kit.Netagent, kit.Native)
}

// settle waits until netagent has nothing left to do, and returns the host's state and what the processes hold.
func settle(t *testing.T, host kit.Host, namespaces []string) (state map[string][]string, fewest map[string]int) {
	kit.Await(t, "the host has the tenants' namespaces and no others", func() error {
		return kit.Expect(cmp.Diff(namespaces, host.Namespaces(t)), "")
	})
	kit.Await(t, "the host comes to rest", func() error {
		host.AwaitIdle(t)
		host.AwaitNoDiff(t)
		earlier := state
		state = observe(t, host)
		return kit.Expect(cmp.Diff(earlier, state), "")
	})
	// Announcements and reports come and go; a leak is in every sample.
	fewest = holdings(t, host)
	kit.Holds(t, "netagent can be sampled", 6*time.Second, func() error {
		now := holdings(t, host)
		for what := range fewest {
			fewest[what] = min(fewest[what], now[what])
		}
		return nil
	})
	return state, fewest
}

// observe asks the host's own tools, and leaves out indexes, counters and the order of what has no order.
func observe(t *testing.T, host kit.Host) map[string][]string {
	state := map[string][]string{
		"switch": strings.Split(host.Sh(t, `ovs-vsctl -f csv -d bare --no-headings --columns=name,type,external_ids list interface | sort
			ls /sys/class/net`), "\n"),
	}
	for _, namespace := range host.Namespaces(t) {
		state[namespace] = strings.Split(host.Namespace(namespace).Sh(t, `
			ip -j address | jq -r '.[] | "\(.ifname) \(.address) mtu \(.mtu) up \(.flags | any(. == "UP"))",
				(.ifname as $name | .addr_info[] | "\($name) \(.local)/\(.prefixlen)")' | sort
			for family in -4 -6; do ip $family route show table all | sort; ip $family rule; done
			for save in iptables-save ip6tables-save; do
				$save | awk '/^\*/ {table = $1} /^:neutron/ {print table, $1} /^-A/ {print table, $2, $0}' | sort -s -k1,2
			done
			ss -Hlntu | awk '{print $1, $5}' | sort
			sysctl net.ipv4.ip_forward net.ipv6.conf.all.forwarding`), "\n")
	}
	return state
}

var (
	creator   = regexp.MustCompile(`(?m)^created by (\S+)`)
	varyingID = regexp.MustCompile(`[0-9a-f-]{36}|\d+`)
)

// holdings counts each process's descriptors by their kind, and the agent's goroutines by their creator. The
// guest-services process has no profile to ask for.
func holdings(t *testing.T, host kit.Host) map[string]int {
	counts := map[string]int{}
	for process, folder := range host.Processes(t) {
		descriptors, err := os.ReadDir(folder + "/fd")
		kit.Check(t, err)
		for _, descriptor := range descriptors {
			if target, err := os.Readlink(folder + "/fd/" + descriptor.Name()); err == nil {
				counts[fmt.Sprint(process, "-descriptors ", varyingID.ReplaceAllString(target, "N"))]++
			}
		}
	}
	var stacks strings.Builder
	kit.Check(t, host.Control().Profile(t.Context(), "goroutine?debug=2", &stacks))
	for _, match := range creator.FindAllStringSubmatch(stacks.String(), -1) {
		counts["goroutines of "+match[1]]++
	}
	return counts
}
