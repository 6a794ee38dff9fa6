package dnsmasq

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"netagent/pkg/netutil/spec"
)

// restartReason returns why a running process cannot serve the instance, whatever its files say.
func (s *Daemons) restartReason(instance Instance, pid int) (reason string, err error) {
	commandLine, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	if err != nil {
		return "", err
	}
	if !s.Settings.equivalent(strings.Split(string(commandLine), "\x00"), s.Settings.commandLine(instance)) {
		return "its command line was out of date", nil
	}
	if inside, err := s.Process(instance.Folder, instance.Network.ID).FindIn(instance.Namespace); err != nil {
		return "", err
	} else if inside == 0 {
		return "its namespace was made anew", nil
	}
	config, configErr := os.Stat(s.Settings.ConfigFile)
	start, startErr := os.Stat(instance.path(pidFile))
	if configErr == nil && startErr == nil && config.Mode().IsRegular() &&
		config.ModTime().After(start.ModTime()) && config.ModTime().Before(time.Now()) {
		return "dnsmasq_config_file changed", nil
	}
	return "", nil
}

// Diff returns what Serve would change, and changes nothing.
func (s *Daemons) Diff(ctx context.Context, instance Instance) (changes []spec.Change, err error) {
	pid, err := s.Process(instance.Folder, instance.Network.ID).Find()
	reason := "it does not run"
	if pid != 0 {
		reason, err = s.restartReason(instance, pid)
	}
	if reason == "" && !Responsive(ctx, instance.Namespace, pid) {
		reason = "it does not answer"
	}
	if reason != "" && err == nil {
		changes = started("dnsmasq: " + reason)
	}
	// A read of ours must not be taken for dnsmasq's.
	s.mu.Lock()
	d := s.byFolder[instance.Folder]
	s.mu.Unlock()
	if d != nil {
		d.mu.Lock()
		defer d.mu.Unlock()
	}
	for _, file := range s.Settings.render(instance.Network).list() {
		if !file.current(s.Store, instance) {
			changes = append(changes, spec.Changed(spec.KindFile, instance.path(file.name)))
		}
	}
	return changes, err
}
