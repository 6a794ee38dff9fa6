//go:build e2e

// Package image builds the image with podman, and runs it as Kolla and Helm run the stock agents: one container a role.
// podman runs on a host of the lab, so "the host's network" is that one's.
package image

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"netagent/test/internal/kit"
)

func TestMain(m *testing.M) { kit.Main(m, kit.Lab{Suite: "trixie"}) }

const podman = "podman --events-backend=none --cgroup-manager=cgroupfs"

var roles = []string{"l3", "dhcp", "metadata"}

func absolute(t *testing.T, path string) string {
	path, err := filepath.Abs(path)
	kit.Check(t, err)
	return path
}

func TestImage(t *testing.T) {
	packages := os.Getenv("NETAGENT_PACKAGES")
	if packages == "" {
		t.Fatal("NETAGENT_PACKAGES must name the packages: run `make real-image`")
	}
	host := kit.Hosts()[0]
	// podman's storage and the volumes go with the lab.
	host.Sh(t, "mount -t tmpfs tmpfs /var/lib; mount -t tmpfs tmpfs /var/tmp")
	// crun wants to see this, though it makes no cgroup.
	host.Sh(t, "unshare --cgroup mount -t cgroup2 -o ro cgroup2 /sys/fs/cgroup")
	host.Sh(t, "%s import --change ENV=PATH=/usr/local/bin:/usr/sbin:/usr/bin /var/cache/netagent-lab/image-base.tar debian", podman)
	build := func(t *testing.T, file, options string) {
		host.Sh(t, "%s build --ulimit=nofile=1024:1024 --ulimit=nproc=4096:4096 --isolation=chroot --pull=never --file %s %s %s", podman, absolute(t, file), options, packages)
	}
	const containerfile = "../../../packaging/image/Containerfile"
	kit.Nova(t)

	t.Run("Kolla", func(t *testing.T) {
		build(t, "testdata/kolla.Containerfile", "--tag stock")
		build(t, containerfile, "--build-arg BASE=localhost/stock --target kolla --tag kolla")
		asKolla(t, host)
	})
	t.Run("Helm", func(t *testing.T) {
		build(t, containerfile, "--build-arg BASE=localhost/debian --tag helm")
		asHelm(t, host)
	})
}

// writeSettings returns a folder for /etc/neutron, with the host's files and more lines of [DEFAULT].
func writeSettings(t *testing.T, host kit.Host, name, lines string) string {
	folder := kit.Path(host.Name, name)
	host.Sh(t, `mkdir -p %[1]s/neutron.conf.d; cd %[1]s; cp ../neutron.conf ../*_agent.ini .
		printf '[DEFAULT]\n%[2]s\n' >>neutron.conf`, folder, lines)
	return folder
}

func stockCommand(role string) string {
	return fmt.Sprintf("neutron-%[1]s-agent --config-file /etc/neutron/neutron.conf --config-file /etc/neutron/%[1]s_agent.ini", role)
}

// start runs a role's container until the test ends.
func start(t *testing.T, host kit.Host, role string, arguments ...string) {
	if role != "metadata" {
		arguments = append([]string{"--privileged -v /run/netns:/run/netns:shared -v /run/openvswitch:/run/openvswitch"}, arguments...)
	}
	host.Sh(t, "%s run --detach --name %s --ulimit=host --cgroups=disabled --network=host --uts=host --log-driver=k8s-file %s",
		podman, role, strings.Join(arguments, " "))
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(host.Try("%s logs --tail 30 %s 2>&1; tail -n 30 /var/lib/logs/*%[2]s*", podman, role))
		}
		host.Sh(t, "%s rm --force %s", podman, role)
	})
}

// awaitHealthy asks as Kolla's health check and Helm's readiness probe do: as the container's user, for a process of
// the agent's name that is connected to the broker.
func awaitHealthy(t *testing.T, host kit.Host, role string) {
	t.Helper()
	kit.Await(t, "the "+role+" container is healthy", func() error {
		_, err := host.Try(`%s exec %s sh -c 'ss -Hntp dport 5672 | grep -E "pid=($(pgrep -d "|" -f "neutron-%[2]s-agen[t] ")),"'`, podman, role)
		return err
	})
}

// exercise shows a guest's first packet, and what a restart of each container leaves of it.
func exercise(t *testing.T, host kit.Host, since time.Time) {
	host.AwaitAgents(t, kit.Stock, since)
	awaitHealthy(t, host, "l3")
	awaitHealthy(t, host, "dhcp")
	t.Run("first packet", func(t *testing.T) { kit.FirstPacket(t, host) })

	tenant := kit.NewTenant(t, kit.RouterKind{}, host, "10.60.0.0/24")
	tenant.Guest.AwaitIdentified(t)
	pings := kit.Outside.Watch(t, tenant.Floating.Address)
	for _, role := range roles {
		// The exit code tells a stop by SIGTERM from one by SIGKILL.
		ended := host.Sh(t, "%[1]s stop --time 60 %[2]s >/dev/null; %[1]s inspect --format '{{.State.ExitCode}}' %[2]s", podman, role)
		if ended != "0" && ended != "143" {
			t.Errorf("the %s container ends with exit code %s", role, ended)
		}
		host.Sh(t, "%s start %s", podman, role)
	}
	tenant.Grow(t).AwaitIdentified(t)
	pings.NoneLost(t, "the containers' restarts")
	kit.Await(t, "netagent diff is empty", func() error {
		_, err := host.Try("%[1]s exec l3 netagent diff; %[1]s exec dhcp netagent diff", podman)
		return err
	})
}

// asKolla has one volume for every role's state, and a log file for each.
func asKolla(t *testing.T, host kit.Host) {
	host.Sh(t, "install -d -o 42435 -g 42435 /var/lib/state /var/lib/logs")
	since := time.Now()
	for _, role := range roles {
		settings := writeSettings(t, host, "kolla-"+role, "state_path = /var/lib/neutron/kolla\nlog_dir = /var/log/kolla/neutron")
		command := "exec " + stockCommand(role)
		if role == "l3" {
			command = "neutron-netns-cleanup --force\n" + stockCommand(role)
		}
		kit.Check(t, os.WriteFile(filepath.Join(settings, "command"), []byte(command+"\n"), 0o644))
		start(t, host, role, "--privileged -v", settings+":/etc/neutron:ro",
			"-v /var/lib/state:/var/lib/neutron/kolla -v /var/lib/logs:/var/log/kolla/neutron kolla")
	}
	exercise(t, host, since)
	host.Sh(t, "grep -q 'stopped; forwarding goes on' /var/lib/logs/neutron-l3-agent.log")
	if said, err := host.Try("%s exec --user nobody l3 netagent --version", podman); err == nil {
		t.Errorf("any user may run the program with its capabilities: %s", said)
	}
}

// asHelm has a read-only root, a state_path that each start finds empty, and a shared folder for the metadata socket.
func asHelm(t *testing.T, host kit.Host) {
	const sockets = "/var/lib/neutron/openstack-helm"
	host.Sh(t, "install -d -o 42424 /var/lib/sockets; touch /run/xtables.lock")
	settings := writeSettings(t, host, "helm", "state_path = /var/lib/neutron\nmetadata_proxy_socket = "+sockets+"/metadata_proxy")
	since := time.Now()
	for _, role := range roles {
		start(t, host, role, "--user 42424 --read-only --read-only-tmpfs=false -v", settings+":/etc/neutron:ro",
			"--tmpfs /tmp --tmpfs /var/lib/neutron:mode=777 -v /run/xtables.lock:/run/xtables.lock -v /var/lib/sockets:"+sockets,
			"helm", stockCommand(role), "--config-dir /etc/neutron/neutron.conf.d")
	}
	exercise(t, host, since)
}
