package firewall

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"netagent/pkg/netutil/child/environ"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
)

const (
	// iptablesTimeout bounds one program. It also bounds the time in which a reconcile starts programs.
	iptablesTimeout = 30 * time.Second
	// xtablesLockSeconds is how long iptables-legacy waits for the lock that it shares with the whole host.
	xtablesLockSeconds = "10"
	// pipeTimeout is for a wrapper script whose child holds the output open after the script has been killed.
	pipeTimeout = time.Second
)

// iptablesTools are the iptables programs of one back end.
type iptablesTools struct {
	// variant is empty for the host's choice, or else "-legacy" or "-nft".
	variant     string
	nftables    bool
	randomFully bool
}

var hostIptables = probeOnce("")

// probeOnce returns a function that probes until that has succeeded once.
func probeOnce(variant string) func(context.Context) (iptablesTools, error) {
	var probed atomic.Pointer[iptablesTools]
	return func(ctx context.Context) (iptablesTools, error) {
		if tools := probed.Load(); tools != nil {
			return *tools, nil
		}
		tools, err := probeIptables(ctx, variant)
		if err == nil {
			probed.Store(&tools)
		}
		return tools, err
	}
}

func probeIptables(ctx context.Context, variant string) (iptablesTools, error) {
	here := func(start func() error) error { return start() }
	version, err := runIptables(ctx, here, "", "iptables"+variant, "--version")
	if err != nil {
		return iptablesTools{}, fmt.Errorf("probe iptables: %w", err)
	}
	var major, minor, patch int
	if _, err := fmt.Sscanf(version, "iptables v%d.%d.%d", &major, &minor, &patch); err != nil {
		return iptablesTools{}, fmt.Errorf("probe iptables: %.80q names no version: %w", version, err)
	}
	return iptablesTools{
		variant:     variant,
		nftables:    strings.Contains(version, "nf_tables"),
		randomFully: slices.Compare([]int{major, minor, patch}, []int{1, 6, 2}) >= 0,
	}, nil
}

func (t iptablesTools) save(ctx context.Context, ns spec.Namespace, ipv6 bool) (ruleset, error) {
	saved, err := runIptables(ctx, entering(ns), "", iptablesName(ipv6)+t.variant+"-save")
	if err != nil {
		return nil, err
	}
	return parseRuleset(saved)
}

// restore runs to its end once it has begun, also if this process exits: it commits table by table, and the marks of
// one table mean nothing without the filters of the next.
func (t iptablesTools) restore(ctx context.Context, enter func(func() error) error, ipv6 bool, script string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	args := []string{"--noflush"}
	if !t.nftables {
		args = append(args, "--wait", xtablesLockSeconds)
	}
	_, err := runIptables(context.WithoutCancel(ctx), enter, script, iptablesName(ipv6)+t.variant+"-restore", args...)
	return err
}

func runIptables(ctx context.Context, enter func(func() error) error, input, program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, iptablesTimeout)
	defer cancel()
	var stdout, stderr bytes.Buffer // a strings.Builder would cost a copy buffer of 32 KiB each
	command := exec.CommandContext(ctx, program, args...)
	command.Env = environ.Minimal()
	command.WaitDelay = pipeTimeout
	command.Stdout, command.Stderr = &stdout, &stderr
	if input != "" {
		file, err := fileInMemory(input)
		if err != nil {
			return "", fmt.Errorf("run %s: %w", program, err)
		}
		defer file.Close()
		command.Stdin = file
	}
	if err := enter(command.Start); err != nil {
		return "", fmt.Errorf("run %s: %w", program, err)
	}
	if err := command.Wait(); err != nil {
		return "", fmt.Errorf("%s: %w: %.300s", program, err, strings.Join(strings.Fields(stderr.String()), " "))
	}
	return stdout.String(), nil
}

// fileInMemory holds a child's whole input. A pipe takes 64 KiB, and the rest would be lost with this process.
func fileInMemory(text string) (*os.File, error) {
	descriptor, err := unix.MemfdCreate("rules", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(descriptor), "rules")
	if _, err := file.WriteAt([]byte(text), 0); err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}

func entering(ns spec.Namespace) func(func() error) error {
	return func(work func() error) error { return namespace.Do(ns, work) }
}
