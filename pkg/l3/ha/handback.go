package ha

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
	"netagent/pkg/state"
)

// HandBack ends the conntrackd that netagent started for a router, and removes its files. A stock agent that uses
// conntrackd then starts its own, in the mode of its peers, and any other would never end it. keepalived goes on.
func HandBack(ctx context.Context, runPath string, store *state.Store, router neutron.ID) ([]spec.Change, error) {
	node := &Node{Options: Options{RunPath: runPath, ConfsPath: confsPathOf(runPath, router)}, Store: store}
	i := newInstance(node, router, nil)
	pid, err := i.conntrackd.Own.Find()
	if err != nil {
		return nil, err
	}
	copies := i.conntrackdCopies(pid)
	stopped, err := i.conntrackd.Own.Stop(ctx)
	if err != nil {
		return nil, err
	}
	for _, path := range copies {
		err = errors.Join(err, store.RemoveAll(path))
	}
	for _, name := range []string{conntrackdFile, conntrackdLock, conntrackdSocket} {
		err = errors.Join(err, os.RemoveAll(i.runPath(name)))
	}
	if !stopped {
		return nil, err
	}
	return []spec.Change{spec.Removed(spec.KindProcess, "conntrackd")}, err
}

// confsPathOf reads ha_confs_path from root's own file, as a hand-back has no configuration. It is empty if
// keepalived was never configured.
func confsPathOf(runPath string, router neutron.ID) string {
	entry, _ := os.ReadFile(filepath.Join(runPath, string(router), entryFile))
	firstLine, _, _ := strings.Cut(string(entry), "\n")
	stockFile, found := strings.CutPrefix(firstLine, "$CONFIG=")
	if !found {
		return ""
	}
	return filepath.Dir(filepath.Dir(stockFile))
}

// conntrackdCopies lists the files in the stock agent's folder that still stand for our conntrackd.
func (i *instance) conntrackdCopies(pid int) (paths []string) {
	if i.ConfsPath == "" {
		return nil
	}
	if named, _ := i.conntrackd.Inherited.Find(); named == pid {
		paths = append(paths, i.conntrackd.Inherited.PIDFile)
	}
	if target, _ := os.Readlink(i.stock.Path(conntrackdSocket)); target == i.runPath(conntrackdSocket) {
		paths = append(paths, i.stock.Path(conntrackdSocket))
	}
	if own, err := os.ReadFile(i.runPath(conntrackdFile)); err == nil && i.stock.Holds(conntrackdFile, string(own)) {
		paths = append(paths, i.stock.Path(conntrackdFile))
	}
	return paths
}
