package cli

import (
	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/unit"
	"netagent/pkg/control"
)

type manualEntry struct{ term, text string }

// referenceSections are the parts of the man page that no help text has.
var referenceSections = []struct {
	title   string
	entries []manualEntry
}{
	{"SIGNALS", []manualEntry{
		{"SIGTERM, SIGINT", "End the daemon. A change that is under way gets up to 10 s. Forwarding goes on, and so do " +
			"DHCP, DNS and router advertisements until 'netagent release'."},
		{"SIGHUP", "Read the configuration again, and the topology file if there is one. Settings that are safe to " +
			"change, such as debug, take effect. The log names each changed key that needs a restart."},
		{"SIGQUIT, SIGABRT", "Print the stack of every goroutine to standard error, and end at once. " +
			"systemd's watchdog sends SIGABRT."},
	}},
	{"ENVIRONMENT", []manualEntry{
		{"OS_SECTION__KEY", "Sets a key, and overrides the files. An example is OS_DEFAULT__DHCP_DRIVER=native."},
		{"NETAGENT_FLAGS", "The daemon's flags, in /etc/default/netagent. The unit and 'netagent check' read it there."},
		{unit.TakeoverVariable, "The unit sets it to yes. The daemon then stops the stock agents' units for its roles, " +
			"once it knows that it can start. With any other value it waits for them to end."},
		{"PATH", "Where iptables, dnsmasq, keepalived and the other programs are found."},
		{"TZ, XTABLES_LOCKFILE, XTABLES_LIBDIR", "Are passed on to those programs, along with PATH."},
		{"KOLLA_NEUTRON_WRAPPERS", "Kolla sets it to true where dnsmasq and keepalived run in containers of their own."},
		{"GOGC, GOMAXPROCS", "Replace netagent's own tuning of the Go runtime."},
	}},
	{"FILES", []manualEntry{
		{config.DefaultDirectory + "/neutron.conf", "The settings of every role."},
		{config.DefaultDirectory + "/{l3,dhcp,metadata}_agent.ini", "The settings of one role."},
		{"/etc/default/netagent", "The flags and the environment with which systemd starts the daemon."},
		{"/var/lib/neutron/", "The default state_path. It holds the files that are shared with the stock agents, and " +
			"the saved state in netagent/."},
		{config.StandaloneStatePath + "/", "The default state_path with --topology."},
		{control.RunDirectory + "/", "The control socket, the locks, and the files of keepalived and conntrackd. " +
			"It must last through a restart."},
		{"/run/netagent-firewall/, /run/netagent-dnsmasq/", "A cache of each namespace's rules, and the checked copy of " +
			"dnsmasq_config_file."},
		{"/run/netns/", "The namespaces of routers and networks."},
		{"/usr/lib/sysctl.d/60-netagent.conf", "Raises the limits that all namespaces of a host share."},
	}},
}
