package netutil

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"time"

	"github.com/coreos/go-iptables/iptables"
	"golang.org/x/sys/unix"
)

const iptablesTimeout = time.Minute

// iptablesTools are the iptables programs of one back end.
type iptablesTools struct {
	// variant is empty for the host's choice, or else "-legacy" or "-nft".
	variant     string
	nftables    bool
	randomFully bool
}

var probedIptables atomic.Pointer[iptablesTools]

// hostIptables probes once, unless that fails.
func hostIptables(ctx context.Context) (iptablesTools, error) {
	if tools := probedIptables.Load(); tools != nil {
		return *tools, nil
	}
	tools, err := probeIptables(ctx, "")
	if err == nil {
		probedIptables.Store(&tools)
	}
	return tools, err
}

func probeIptables(ctx context.Context, variant string) (iptablesTools, error) {
	features, err := iptables.New(iptables.Path("iptables" + variant))
	if err != nil {
		return iptablesTools{}, fmt.Errorf("probe iptables: %w", err)
	}
	// The library keeps the back end to itself.
	version, err := exec.CommandContext(ctx, "iptables"+variant, "--version").Output()
	if err != nil {
		return iptablesTools{}, fmt.Errorf("probe iptables: %w", err)
	}
	return iptablesTools{
		variant:     variant,
		nftables:    bytes.Contains(version, []byte("nf_tables")),
		randomFully: features.HasRandomFully(),
	}, nil
}

func (t iptablesTools) save(ctx context.Context, ns Namespace, ipv6 bool) (ruleset, error) {
	saved, err := runIptables(ctx, ns.Do, "", iptablesName(ipv6)+t.variant+"-save")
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
		args = append(args, "--wait", "30")
	}
	_, err := runIptables(context.WithoutCancel(ctx), enter, script, iptablesName(ipv6)+t.variant+"-restore", args...)
	return err
}

// inScratchNamespace is Namespace.Do for a new, nameless namespace, which ends with what work started in it.
func inScratchNamespace(work func() error) error {
	return onBorrowedThread(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("make a scratch namespace: %w", err)
		}
		return work()
	})
}

func runIptables(ctx context.Context, enter func(func() error) error, input, program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, iptablesTimeout)
	defer cancel()
	var stdout, stderr bytes.Buffer // a strings.Builder would cost a copy buffer of 32 KiB each
	command := exec.CommandContext(ctx, program, args...)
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
