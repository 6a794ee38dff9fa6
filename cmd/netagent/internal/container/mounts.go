package container

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/control"
	"netagent/pkg/netutil/child"
	"netagent/pkg/netutil/namespace"
)

type (
	mount      procfs.MountInfo
	mountTable []*procfs.MountInfo
)

func readMounts() (mountTable, error) { return procfs.GetMounts() }

// holding returns the mount on which a path lies, or would lie if it were made.
func (t mountTable) holding(path string) mount {
	var stat unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_MNT_ID, &stat) != nil && path != filepath.Dir(path) {
		return t.holding(filepath.Dir(path))
	}
	for _, m := range t {
		if uint64(m.MountID) == stat.Mnt_id {
			return mount(*m)
		}
	}
	return mount{}
}

func (m mount) isImage() bool { return m.MountPoint == "/" && strings.Contains(m.FSType, "overlay") }

// lasts is false where it is known that the files go with the container or its pod.
func (m mount) lasts() bool {
	return !m.isImage() && m.FSType != "tmpfs" && !strings.Contains(m.Root, "kubernetes.io~empty-dir")
}

// propagates reports whether what is mounted below it shows outside the container, as far as can be seen from inside.
func (m mount) propagates() bool {
	_, shared := m.OptionalFields["shared"]
	return shared && !m.isImage()
}

// SharesNamespaces reports whether the namespaces that are named here outlive the container.
func SharesNamespaces() bool {
	mounts, err := readMounts()
	return err != nil || mounts.holding(namespace.Dir).propagates()
}

// Fault is something wrong with how the container was made.
type Fault struct {
	Subject, Text string
	// Severe is set where tenants lose traffic, or the daemon cannot work.
	Severe bool
}

// Faults lists what is wrong with the container around these roles.
func Faults(loaded *config.Config) (faults []Fault) {
	mounts, err := readMounts()
	if err != nil {
		return []Fault{{"/proc", "the mounts cannot be checked: " + err.Error(), true}}
	}
	add := func(wrong, severe bool, subject, text string) {
		if wrong {
			faults = append(faults, Fault{subject, text, severe})
		}
	}
	settings := loaded.Shared()
	socketDirectory := filepath.Dir(settings.MetadataSocket.Path)
	socketMount := mounts.holding(socketDirectory)
	add(len(loaded.Roles) < len(config.Roles) && (socketMount.isImage() || strings.Contains(socketMount.Root, "kubernetes.io~empty-dir")), false,
		socketDirectory, "is this container's alone, so metadata requests cannot pass between containers: mount one directory there in all of them")
	if len(loaded.NamespaceRoles()) == 0 {
		return faults
	}

	add(!mounts.holding(namespace.Dir).propagates(), true, namespace.Dir,
		"is not shared with the host, so every router and network ends with the container: mount the host's with :shared, or as Bidirectional")
	add(readOnly(namespace.Dir), true, namespace.Dir, "is read-only, so no namespace can be made: mount the host's, writable")
	add(readOnly("/proc/sys/net"), true, "/proc/sys", "is read-only, so no router can forward: make the container privileged, or unmask that path")
	for _, directory := range runDirectories {
		_, err := os.Stat(directory)
		add(err != nil && readOnly(filepath.Dir(directory)), directory == control.RunDirectory, directory,
			"is missing from a read-only /run: make the directory in the image, or mount one there")
	}
	add(!mounts.holding(settings.StatePath).lasts() && lastingFolder(mounts, settings.StatePath, settings.MetadataSocket.Path) == "", false,
		settings.StatePath, "does not outlast the container, so a drain is forgotten and a start must wait for the server: mount a volume there")
	add(child.InOwnPIDNamespace() && (child.InSideContainer("dnsmasq") || child.InSideContainer("keepalived")), true, "PID namespace",
		"is the container's own, so the processes that Kolla's wrappers start cannot be seen: use the host's")
	return faults
}
