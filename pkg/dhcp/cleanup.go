package dhcp

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

// Cleanup removes every network that a DHCP agent has on this host, with its processes, files and saved state, and
// returns a line for each. With dryRun it only returns the lines. No agent may be running, and the server is not
// asked: the DHCP ports stay, for the next agent to use.
func Cleanup(ctx context.Context, options Options, dryRun bool) (lines []string, err error) {
	a := New(options)
	ids, err := a.networksOnHost(ctx)
	for _, id := range ids {
		lines = append(lines, fmt.Sprintf("network %s: namespace %s, with its ports, processes and files", id, namespaceOf(id)))
		if !dryRun {
			_, failure := a.removeFromHost(ctx, id, a.foldersOf(id, nil))
			err = errors.Join(err, failure)
		}
	}
	saved, failure := options.removeSaved(savedNetworks, dryRun)
	return append(lines, saved...), errors.Join(err, failure)
}

// CleanupDistributed is Cleanup for Distributed, which leaves only saved state. Of the options it reads only Store.
func CleanupDistributed(options Options, dryRun bool) (lines []string, err error) {
	return options.removeSaved(savedDistributed, dryRun)
}

func (o Options) removeSaved(kind string, dryRun bool) (lines []string, err error) {
	folder := o.Store.Path("netagent", kind)
	if _, missing := os.Stat(folder); missing == nil {
		lines = []string{"saved state " + folder}
	}
	if lines != nil && !dryRun {
		err = o.Store.RemoveAll(folder)
	}
	return lines, err
}

// networksOnHost lists the networks that have a namespace, a port or a folder here. With an error the list is partial.
func (a *Agent) networksOnHost(ctx context.Context) ([]neutron.ID, error) {
	ids := a.listFolders()
	namespaces, err := a.options.Host.Namespaces(ctx)
	if err != nil {
		namespaces, _ = namespace.List()
	}
	for _, ns := range namespaces {
		if id, err := neutron.ParseID(strings.TrimPrefix(string(ns), spec.DHCPPrefix)); err == nil && namespaceOf(id) == ns {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids), err
}

// listFolders returns the networks that have a folder in dhcp_confs, and notes the folders of segments.
func (a *Agent) listFolders() []neutron.ID {
	ids, others := readFolder(a.options.ConfDir)
	segments := slices.DeleteFunc(others, func(name string) bool { return name != "None" && strings.Trim(name, "0123456789") != "" })
	for _, segment := range segments {
		more, _ := readFolder(filepath.Join(a.options.ConfDir, segment))
		ids = append(ids, more...)
	}
	a.segmentFolders.Store(&segments)
	return ids
}

func readFolder(path string) (networks []neutron.ID, others []string) {
	entries, _ := os.ReadDir(path)
	for _, entry := range entries {
		if id, err := neutron.ParseID(entry.Name()); err == nil && string(id) == entry.Name() && entry.IsDir() {
			networks = append(networks, id)
		} else if entry.IsDir() {
			others = append(others, entry.Name())
		}
	}
	return networks, others
}

// foldersOf lists where an earlier agent, or what was served, may have a network's dnsmasq. was may be nil.
func (a *Agent) foldersOf(id neutron.ID, was *served) []string {
	folders := []string{a.options.folderOf(id, segment{})}
	if segments := a.segmentFolders.Load(); segments != nil {
		for _, segment := range *segments {
			folders = append(folders, filepath.Join(a.options.ConfDir, segment, string(id)))
		}
	}
	if was != nil {
		for _, iface := range was.interfaces {
			folders = append(folders, iface.folder)
		}
	}
	slices.Sort(folders)
	return slices.Compact(folders)
}

// removeFromHost leaves the folders to the last, since a stock agent finds a network by them.
func (a *Agent) removeFromHost(ctx context.Context, id neutron.ID, folders []string) ([]spec.Change, error) {
	changes, err := a.stock.EndProxy(ctx, id)
	stopped, stopErr := a.endDnsmasqs(ctx, id, folders)
	removed, removeErr := a.options.Host.Remove(ctx, namespaceOf(id))
	changes = slices.Concat(changes, stopped, removed)
	err = errors.Join(err, stopErr, removeErr)
	if err != nil {
		return changes, err
	}
	for _, folder := range folders {
		err = errors.Join(err, a.options.Store.RemoveAll(folder))
	}
	return changes, err
}

func (a *Agent) endDnsmasqs(ctx context.Context, id neutron.ID, folders []string) (changes []spec.Change, err error) {
	for _, folder := range folders {
		stopped, failure := a.dnsmasq.Stop(ctx, folder, id)
		err = errors.Join(err, failure)
		if stopped {
			changes = append(changes, spec.Removed(spec.KindProcess, "dnsmasq"))
		}
	}
	return changes, err
}
