// Package daemon assembles the roles from the configuration, and runs them.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"netagent/cmd/netagent/internal/claim"
	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/health"
	"netagent/cmd/netagent/internal/metrics"
	"netagent/cmd/netagent/internal/process"
	"netagent/cmd/netagent/internal/stockagents"
	"netagent/pkg/dhcp"
	"netagent/pkg/directory"
	"netagent/pkg/guest/monitor"
	"netagent/pkg/l3"
	"netagent/pkg/metadata"
	"netagent/pkg/netutil"
	"netagent/pkg/reconcile"
	"netagent/pkg/state"
)

// Options say what to run.
type Options struct {
	Config *config.Config
	// Topology is the file that stands in for Neutron, if any.
	Topology string
	// Socket is the control socket, if it is not to be the usual one.
	Socket  string
	Version string
	Stderr  io.Writer
	// Listening, unless nil, is called when nothing more can refuse the start. Its error ends the daemon.
	Listening func(context.Context) error
	// Synced, unless nil, is called whenever every role is found to have synced.
	Synced func()
}

// BadInput is a fault in the configuration or the topology file, which another start would not mend.
type BadInput struct{ error }

func (b BadInput) Unwrap() error { return b.error }

// daemon is not changed once its parts run, but for waitingFor and reloaded.
type daemon struct {
	Options
	startedAt time.Time
	log       *slog.Logger
	logs      map[config.Role]*slog.Logger
	// loggers are what logs write to. Their levels can change.
	loggers map[config.Role]*process.Logger
	calls   *metrics.Calls
	health  *health.Monitor
	source  source
	hosts   map[netutil.Options]*netutil.Host
	stores  map[string]*state.Store
	claim   claim.Claim
	// runDirectory holds the sockets.
	runDirectory string
	// Only the monitors run beside a stock agent, and the other parts outlast the roleLoops.
	monitors, roleLoops, parts []part
	waitingFor                 atomic.Pointer[stockagents.Agent]
	reloaded                   atomic.Pointer[config.Config]
	syncStarts                 chan struct{}

	names     *reconcile.Names
	directory directory.Directory
	guests    *monitor.Monitor
	metadata  *metadata.Service
	// Each of these is nil unless it runs.
	routers     *l3.Agent
	networks    *dhcp.Agent
	distributed *dhcp.Distributed
}

// Run serves until ctx ends or a part fails, and leaves the host as it is. The roles wait for no other program
// than a stock agent, so that saved state is served at once. The caller must exit when it returns.
func Run(ctx context.Context, options Options) error {
	// Go ends a panic, and the watchdog's SIGABRT, with exit code 2. That is our code for a bad setting, after which
	// systemd does not restart us.
	debug.SetTraceback("crash")
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, unix.SIGHUP)
	// Unless it is asked for, a write to a closed standard error would end the process.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)

	d, err := assemble(options)
	if err != nil {
		return err
	}
	if err := d.checkSettings(); err != nil {
		return BadInput{err}
	}
	process.Tune(d.log)
	// This comes first, as the record of the claim would tell an earlier guest-services process to make way.
	d.guests.Inherit()
	if err := d.claim.Record(); err != nil {
		return err
	}
	d.log.Info("starting", "version", options.Version, "roles", options.Config.Roles, "host", options.Config.Shared().Host)
	d.logDiagnostics(d.Config.Diagnostics)

	if err := d.listen(); err != nil {
		return err
	}
	if d.Listening != nil {
		if err := d.Listening(ctx); err != nil {
			return err
		}
	}
	d.parts = append(d.parts, d.source.run, d.guests.Run)
	d.monitors = append(d.monitors, d.supervise, func(ctx context.Context) error { return d.reloadOn(ctx, hangups) })
	ctx, cancel := d.afterLeaving(ctx)
	defer cancel()
	return d.runParts(ctx)
}

// prepare makes what the roles share, and claims the host.
func prepare(options Options, cleaning bool) (*daemon, error) {
	d := &daemon{
		Options: options, startedAt: time.Now(), logs: map[config.Role]*slog.Logger{}, calls: metrics.NewCalls(), names: reconcile.NewNames(),
		hosts: map[netutil.Options]*netutil.Host{}, stores: map[string]*state.Store{}, syncStarts: make(chan struct{}, 1),
		loggers: map[config.Role]*process.Logger{},
	}
	if err := d.findRunDirectory(); err != nil {
		return nil, err
	}
	for _, role := range options.Config.Roles {
		log, err := process.NewLogger(options.Config.Of(role).Log, options.Stderr)
		if err != nil {
			return nil, BadInput{fmt.Errorf("log_file or log_dir, or a file of log_config_append: %w", err)}
		}
		d.loggers[role] = log
		log.Logger = d.names.Logger(log.Logger)
		d.logs[role] = log.With("role", role)
		if d.log == nil {
			d.log = log.Logger
		}
	}
	slog.SetDefault(d.log)
	directedBy := claim.Neutron
	if options.Topology != "" {
		directedBy = claim.Topology
	}
	if err := d.claim.Take(options.Config, directedBy, cleaning); err != nil {
		return nil, err
	}
	d.settleIn()
	d.guests = monitor.New(d.guestOptions())
	return d, d.openStores(options.Config.NamespaceRoles())
}

func assemble(options Options) (*daemon, error) {
	d, err := prepare(options, false)
	if err != nil {
		return nil, err
	}
	if options.Topology != "" {
		d.source, err = newFileSource(d)
	} else {
		d.source, err = newNeutronSource(d)
	}
	if err != nil {
		return nil, err
	}
	d.addDirectory()
	d.addMetadata()
	if d.Config.Of(config.DHCP) != nil {
		d.addDHCP()
	}
	if d.Config.Of(config.L3) != nil {
		err = d.addL3()
	}
	return d, err
}

// checkSettings refuses what the files alone do not show to be wrong.
func (d *daemon) checkSettings() (err error) {
	if settings := d.Config.Of(config.DHCP); settings != nil {
		_, err = settings.DHCP.Check()
	}
	if settings := d.Config.Of(config.Metadata); settings != nil {
		err = errors.Join(err, settings.Nova.Check())
	}
	return err
}

func (d *daemon) logDiagnostics(diagnostics []config.Diagnostic) {
	for _, diagnostic := range diagnostics {
		level := slog.LevelWarn
		if diagnostic.Severity == config.Note {
			level = slog.LevelInfo
		}
		attributes := []slog.Attr{slog.String("setting", diagnostic.Setting), slog.String("at", diagnostic.Origin), slog.String("remark", diagnostic.Text)}
		attributes = slices.DeleteFunc(attributes, func(attribute slog.Attr) bool { return attribute.Value.String() == "" })
		d.log.LogAttrs(context.Background(), level, "configuration", attributes...)
	}
}
