// Package preflight finds out, without a daemon and without changing the host, whether netagent would work on it.
package preflight

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/coreos/go-iptables/iptables"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/process"
	"netagent/pkg/l3"
	"netagent/pkg/netutil"
	"netagent/pkg/rpcclient"
)

const probeTimeout = 15 * time.Second

// quiet is the log of the parts that are probed: their faults come back as results.
var quiet = slog.New(slog.DiscardHandler)

// Verdict is the outcome of one check.
type Verdict string

// The verdicts.
const (
	Passed Verdict = "ok"
	// Noted is a setting that netagent has no need of.
	Noted Verdict = "note"
	// Warned is something that is lost, while the rest works.
	Warned Verdict = "warning"
	Failed Verdict = "FAILED"
)

// Result is one line of `netagent check`.
type Result struct {
	Verdict Verdict `json:"verdict"`
	// Kind is unit, role, stock, setting, program, container, kernel, socket, broker or file; with a topology also network or port.
	Kind    string `json:"kind"`
	Subject string `json:"subject"`
	Detail  string `json:"detail"`
}

func outcome(kind, subject, purpose string, err error) Result {
	if err != nil {
		return Result{Failed, kind, subject, "needed for " + purpose + ": " + err.Error()}
	}
	return Result{Passed, kind, subject, "for " + purpose}
}

// optional makes a failure a warning.
func (r Result) optional() Result {
	if r.Verdict == Failed {
		r.Verdict = Warned
	}
	return r
}

// needs is what the configuration asks of the kernel.
type needs struct {
	l3, dhcp, dvr, veth, standalone bool
	extensions                      []string
}

// VerdictOf is the verdict on a setting that has a diagnostic.
func VerdictOf(severity config.Severity) Verdict {
	return map[config.Severity]Verdict{config.Note: Noted, config.Warning: Warned, config.Fatal: Failed}[severity]
}

// Check returns every result. The host is looked at only if the configuration says clearly what to look for.
func Check(ctx context.Context, loaded *config.Config, topologyFile string) []Result {
	results := describeSettings(loaded)
	if topologyFile == "" {
		results = append(results, compareWithStock(loaded)...)
	}
	for _, diagnostic := range loaded.Diagnostics {
		subject := diagnostic.Setting
		diagnostic.Setting = ""
		results = append(results, Result{VerdictOf(diagnostic.Severity), "setting", subject, diagnostic.String()})
	}
	if loaded.Err() != nil {
		return append(results, Result{Warned, "setting", "", "the host and the broker are checked once these faults are mended"})
	}

	n := needs{standalone: topologyFile != "", veth: topologyFile != ""}
	if settings := loaded.Of(config.L3); settings != nil {
		n.l3 = true
		n.dvr = settings.L3.Mode != l3.Legacy
		n.extensions = settings.Extensions
		n.veth = n.dvr || usesVeth(settings)
	}
	if settings := loaded.Of(config.DHCP); settings != nil {
		n.dhcp = true
		n.veth = n.veth || usesVeth(settings)
	}
	results = append(results, checkRoles(loaded, n)...)
	results = append(results, outcome("file", loaded.Shared().StatePath, "state_path", writable(loaded.Shared().StatePath)))
	results = append(results, checkLogs(loaded)...)
	results = append(results, checkContainer(loaded)...)
	if n.l3 || n.dhcp {
		results = append(results, checkCapabilities()...)
		results = append(results, checkKernel(ctx, n.features())...)
	}
	if n.standalone {
		return slices.Concat(results, checkNova(ctx, loaded), checkTopology(topologyFile, loaded))
	}
	return slices.Concat(results, checkVPN(ctx, loaded.Of(config.L3)), checkSwitches(ctx, loaded), checkMetadataSocket(loaded), checkNova(ctx, loaded), checkBroker(ctx, loaded.Shared().Broker))
}

func program(name, purpose string) Result {
	_, err := exec.LookPath(name)
	return outcome("program", name, purpose, errors.Unwrap(err))
}

func checkRoles(loaded *config.Config, n needs) (results []Result) {
	if n.l3 || n.dhcp {
		for _, name := range []string{"iptables", "iptables-save", "iptables-restore", "ip6tables-save", "ip6tables-restore"} {
			results = append(results, program(name, "the firewall"))
		}
	}
	if settings := loaded.Of(config.L3); settings != nil && settings.L3.RandomFully {
		if features, err := iptables.New(); err == nil && !features.HasRandomFully() {
			results = append(results, Result{Warned, "setting", "[agent] use_random_fully", "is not honoured: it needs iptables 1.6.2"})
		}
	}
	if settings := loaded.Of(config.L3); settings != nil && !n.standalone && (settings.L3.Mode == l3.Legacy || settings.L3.Mode == l3.DVRSNAT) {
		conntrackd := program("conntrackd", "keeping connections over an HA failover")
		if !settings.L3.HA.Conntrackd {
			conntrackd = conntrackd.optional()
		}
		results = append(results, program("keepalived", "HA routers").optional(), conntrackd)
	}
	if settings := loaded.Of(config.DHCP); settings != nil {
		warnings, err := settings.DHCP.Check()
		driver := "dhcp_driver = " + string(settings.DHCP.Driver)
		results = append(results, outcome("setting", driver, "DHCP and DNS", err))
		for _, warning := range warnings {
			results = append(results, Result{Warned, "setting", driver, warning})
		}
	}
	if settings := loaded.Of(config.Metadata); settings != nil && settings.Nova.HTTPS {
		results = append(results, outcome("file", "Nova's TLS files", "metadata", settings.Nova.Check()))
	}
	return results
}

// writable accepts a directory that is still to be made.
func writable(directory string) error {
	err := process.Access(directory, unix.W_OK)
	if errors.Is(err, fs.ErrNotExist) {
		return writable(filepath.Dir(directory))
	}
	return err
}

// checkLogs accepts a missing file but not a missing directory, since the daemon makes only the file.
func checkLogs(loaded *config.Config) (results []Result) {
	for _, role := range loaded.Roles {
		if logConfig := loaded.Of(role).Log.ConfigAppend; logConfig != "" {
			results = slices.DeleteFunc(results, func(r Result) bool { return r.Subject == logConfig })
			results = append(results, checkLogConfig(logConfig)...)
		}
		for _, path := range process.LogFiles(loaded.Of(role).Log) {
			err := process.Access(path, unix.W_OK)
			if errors.Is(err, fs.ErrNotExist) {
				err = process.Access(filepath.Dir(path), unix.W_OK)
			}
			if result := outcome("file", path, "the log", err); !slices.Contains(results, result) {
				results = append(results, result)
			}
		}
	}
	return results
}

func checkSwitches(ctx context.Context, loaded *config.Config) (results []Result) {
	var seen []netutil.Options
	for _, role := range loaded.NamespaceRoles() {
		options := loaded.Of(role).Interface
		if options.Driver != netutil.OpenVSwitch || slices.Contains(seen, options) {
			continue
		}
		seen = append(seen, options)
		options.Logger = quiet
		host := netutil.NewHost(options)
		probing, stop := context.WithCancel(ctx)
		var running errgroup.Group
		running.Go(func() error { return host.Run(probing) })
		err := host.Ready(probing)
		stop()
		results = append(results, outcome("socket", options.OVSDB, "plugging ports into "+options.Bridge, errors.Join(err, running.Wait())))
	}
	return results
}

// checkMetadataSocket only warns, since the stock agent may be started later.
func checkMetadataSocket(loaded *config.Config) []Result {
	routers, networks := loaded.Of(config.L3), loaded.Of(config.DHCP)
	proxies := routers != nil && routers.MetadataProxy || networks != nil && (networks.DHCP.IsolatedMetadata || networks.DHCP.ForceMetadata)
	if !proxies || loaded.Of(config.Metadata) != nil {
		return nil
	}
	path := loaded.Shared().MetadataSocket.Path
	return []Result{outcome("socket", path, "metadata by another process, unless this one has that role", process.Access(path, unix.W_OK)).optional()}
}

func checkBroker(ctx context.Context, options rpcclient.Options) (results []Result) {
	options.ConnectionName = "netagent check"
	options.Logger = quiet
	client, err := rpcclient.New(options)
	if err != nil {
		return []Result{outcome("setting", "[oslo_messaging_rabbit]", "reaching the broker", err)}
	}
	probing, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	results, reached := loginResults(client.Probe(probing))
	if !reached {
		return results
	}
	declaring, cancel := context.WithTimeout(ctx, 2*probeTimeout)
	defer cancel()
	return append(results, outcome("broker", "queues", "hearing from neutron-server", client.CheckQueues(declaring)))
}

// loginResults only warns of a node that is down while another answers, since the daemon needs just one.
func loginResults(logins map[string]error) (results []Result, reached bool) {
	reached = slices.Contains(slices.Collect(maps.Values(logins)), nil)
	for _, host := range slices.Sorted(maps.Keys(logins)) {
		result := outcome("broker", host, "reaching neutron-server", logins[host])
		if reached {
			result = result.optional()
		}
		results = append(results, result)
	}
	return results, reached
}

func usesVeth(settings *config.Settings) bool {
	options := settings.Interface
	options.Logger = quiet
	return netutil.NewHost(options).UsesVeth()
}
