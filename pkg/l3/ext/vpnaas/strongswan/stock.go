package strongswan

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"netagent/internal/retry"
	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/child/environ"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// The stock agent's folder belongs to another user, and its files can name programs to run. netagent writes there, and
// a daemon that it has started reads from there only when root tells it to: that is a hand-back.

func (d *Daemon) stockPath(names ...string) string {
	return filepath.Join(append([]string{d.ConfigBaseDir, string(d.router)}, names...)...)
}

// stockMount is where charon sees the stock agent's etc: AppArmor lets it read there, and it reads nothing there unasked.
func (i installation) stockMount() string { return filepath.Join(i.configs, "ipsec.d", "private") }

// stockView is empty if the disk takes no writes. Tunnels work without it.
func (d *Daemon) stockView(in installation) []namespace.Bind {
	if d.store.MkdirAll(d.stockPath("etc")) != nil || d.Libreswan || !exists(in.stockMount()) {
		return nil
	}
	return []namespace.Bind{{Source: d.stockPath("etc"), Target: in.stockMount()}}
}

// OfferToStock keeps the files by which a stock agent finds and reloads charon. Call it after a Run that succeeded.
// There is no key among them: that agent writes its own ipsec.secrets before it does anything else.
func (d *Daemon) OfferToStock(connections []neutron.SiteConnection) error {
	if d.Libreswan {
		return nil
	}
	err := errors.Join(d.writeStock(d.ipsecConf(connections), "etc", "ipsec.conf"), link(d.stockPath(), d.runPath(stockLink)))
	if !d.running.Inherited {
		err = errors.Join(err, d.offerProcesses())
	}
	if state.IsDiskFault(err) {
		return nil // the store tells of its disk
	}
	return err
}

func (d *Daemon) offerProcesses() error {
	in, err := d.find()
	if err != nil {
		return err
	}
	starter, err := d.starter.Own.Find()
	if starter == 0 {
		return err
	}
	return errors.Join(
		link(filepath.Join(in.stockMount(), "ipsec.conf"), d.runPath(d.starterFile())),
		link(filepath.Join(in.stockMount(), "ipsec.secrets"), d.runPath(secretsLink)),
		d.writeStock(fmt.Sprintln(starter), "var", "run", starterPIDFile),
		d.writeStock(fmt.Sprintln(d.running.PID), "var", "run", charonPIDFile),
		// The stock agent runs its commands with RunPath hidden.
		d.store.Symlink(fmt.Sprintf("/proc/%d/root%s/%s", starter, in.pids, strokeSocket), d.stockPath("var", "run", strokeSocket)))
}

func link(target, path string) error {
	if old, _ := os.Readlink(path); old == target {
		return nil
	}
	return errors.Join(os.RemoveAll(path), os.Symlink(target, path))
}

func (d *Daemon) writeStock(content string, names ...string) error {
	if old, err := d.store.ReadFile(d.stockPath(names...)); err == nil && string(old) == content {
		return nil
	}
	return d.store.WriteFile(d.stockPath(names...), []byte(content), 0o644)
}

// ipsecConf says in starter's words what is loaded over VICI.
func (s Settings) ipsecConf(connections []neutron.SiteConnection) string {
	var text strings.Builder
	text.WriteString("config setup\n")
	for _, c := range connections {
		if !c.PeerAddress.IsValid() {
			continue
		}
		fmt.Fprintf(&text, "\nconn %s\n", c.ID)
		set := func(key, value string) { fmt.Fprintf(&text, "\t%s=%q\n", key, value) }
		setIf := func(holds bool, key, then, otherwise string) {
			set(key, map[bool]string{true: then, false: otherwise}[holds])
		}
		setTime := func(key string, value time.Duration) { set(key, fmt.Sprint(seconds(value), "s")) }
		set("keyexchange", fmt.Sprint("ikev", c.IKE.Version))
		set("authby", "psk")
		set("mobike", "no")
		setIf(c.IKE.Aggressive, "aggressive", "yes", "no")
		set("left", c.LocalAddress.String())
		set("leftid", identity(c.LocalID))
		set("leftsubnet", strings.Join(texts(c.LocalCIDRs), ","))
		set("right", c.PeerAddress.String())
		set("rightid", identity(c.PeerID))
		set("rightsubnet", strings.Join(texts(c.PeerCIDRs), ","))
		set("ike", ikeProposal(c.IKE))
		set(map[bool]string{true: "ah", false: "esp"}[c.IPsec.AH], childProposal(c.IPsec))
		set("type", mode(c.IPsec))
		setTime("ikelifetime", c.IKE.Lifetime)
		setTime("lifetime", c.IPsec.Lifetime)
		setTime("margintime", margin(min(c.IKE.Lifetime, c.IPsec.Lifetime)))
		setIf(c.ResponseOnly, "auto", "add", "route")
		if c.DPD.Action != neutron.DPDDisabled {
			setIf(restarts(c), "dpdaction", "restart", "clear")
			setTime("dpddelay", c.DPD.Interval)
			setTime("dpdtimeout", c.DPD.Timeout)
		}
	}
	return text.String()
}

// starterSteps take away the keys and connections that a stock agent has loaded, which would outrank netagent's. Their
// SAs stay. The keys go first, since only the connections show that there are any.
func (d *Daemon) starterSteps(ctx context.Context, connections []string) (steps []step) {
	if len(connections) == 0 {
		return nil
	}
	steps = append(steps, step{Change: spec.Removed(spec.KindTunnel, "keys that the stock agent loaded"), make: func() error {
		if err := d.store.WriteFile(d.stockPath("etc", "ipsec.secrets"), nil, 0o600); err != nil && !state.IsDiskFault(err) {
			return err
		}
		return d.stroke(ctx, "rereadsecrets")
	}})
	for _, name := range connections {
		change := spec.Removed(spec.KindTunnel, fmt.Sprintf("settings that the stock agent loaded as %.64q", name))
		steps = append(steps, step{Change: change, make: func() error {
			_ = d.session.tell("uninstall", selector{Child: name}) // it may have no trap
			return d.stroke(ctx, "delete", name)
		}})
	}
	return steps
}

// stroke does what VICI cannot: it reaches what starter has loaded.
func (d *Daemon) stroke(ctx context.Context, arguments ...string) error {
	in, err := d.find()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	command := exec.CommandContext(ctx, in.program("stroke"), arguments...)
	command.Env = environ.Minimal()
	err = namespace.DoInScratch(func() error {
		if err := namespace.BindForChildren([]namespace.Bind{{Source: filepath.Dir(d.running.PIDFile), Target: in.pids}}); err != nil {
			return err
		}
		return command.Run()
	})
	if err != nil {
		return fmt.Errorf("run stroke %s: %w", arguments[0], err)
	}
	return nil
}

// HandBack leaves the charon in a namespace as a stock agent would have started it, with its tunnels up. Where that
// agent runs Libreswan, which needs the ports, it ends charon. No netagent may be serving the router.
func HandBack(ctx context.Context, runPath string, store *state.Store, router neutron.ID, ns spec.Namespace) ([]spec.Change, error) {
	d := Settings{RunPath: runPath, ConfigBaseDir: runPath}.NewDaemon(store, router, nil)
	folder, err := os.Readlink(d.runPath(stockLink))
	if err == nil {
		d.ConfigBaseDir = filepath.Dir(folder)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	running, err := d.findIn(ns)
	if err != nil {
		return nil, err
	}
	opened, err := reach(ctx, running)
	if opened == nil {
		return nil, err
	}
	defer opened.close()
	processes, err := d.processes(ns)
	if err != nil {
		return nil, err
	}
	starter := slices.IndexFunc(processes, func(p child.Process) bool { return p.Program == "starter" })
	if folder == "" || starter < 0 {
		return d.stop(ctx, ns)
	}
	return handToStarter(ctx, opened, processes[starter])
}

// handToStarter has starter load ipsec.conf first: a stock agent does not reload a charon that lists no connection.
func handToStarter(ctx context.Context, s *session, starter child.Process) ([]spec.Change, error) {
	unloading := comparison{session: s}
	steps, err := unloading.configSteps()
	if len(steps) == 0 {
		return nil, err
	}
	if err := starter.Signal(syscall.SIGUSR1); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	for backoff := (retry.Backoff{First: 5 * time.Millisecond, Max: 100 * time.Millisecond}); ctx.Err() == nil; backoff.Wait(ctx) {
		unloading = comparison{session: s}
		if _, err := unloading.configSteps(); err != nil {
			return nil, err
		}
		if len(unloading.ofStarter) > 0 {
			var result Result
			err := result.take(steps)
			return result.Changes, err
		}
	}
	return nil, errors.New("starter does not load ipsec.conf; the system log says why")
}

// Leftover is a stock agent's IKE daemon that cannot be adopted, so that its tunnels are negotiated anew.
type Leftover struct {
	Router neutron.ID
	// Program is pluto, or charon for one that lacks the vici plugin.
	Program string
}

// Survey lists the routers that have a VPN on this host, by the stock agent's folders. It only reads.
func (s Settings) Survey() (routers []neutron.ID, leftovers []Leftover) {
	entries, _ := os.ReadDir(s.ConfigBaseDir)
	for _, entry := range entries {
		router, err := neutron.ParseID(entry.Name())
		if err != nil {
			continue
		}
		routers = append(routers, router)
		has := func(name string) bool {
			return exists(filepath.Join(s.ConfigBaseDir, entry.Name(), "var", "run", name))
		}
		switch {
		case has("pluto.pid") || has("pluto/pluto.pid"):
			leftovers = append(leftovers, Leftover{router, "pluto"})
		case has(charonPIDFile) && !has(viciSocket) && !exists(filepath.Join(s.RunPath, entry.Name(), viciSocket)):
			leftovers = append(leftovers, Leftover{router, "charon"})
		}
	}
	return routers, leftovers
}
