package child

import "testing"

func TestTheProgramOfACommandLine(t *testing.T) {
	const monitor = "neutron-keepalived-state-change"
	for commandLine, want := range map[string]string{
		"/usr/sbin/keepalived -P -f x":                                               "keepalived",
		"/bin/sh /usr/bin/" + monitor + " --router_id x":                             monitor,
		"/usr/bin/python3 (/usr/bin/python3 /usr/bin/" + monitor + " --router_id=x)": monitor,
		"/usr/libexec/platform-python -s /usr/bin/" + monitor:                        monitor,
		"strace keepalived -f x":                                                     "strace",
		"":                                                                           "",
	} {
		if got := programOf(commandLine); got != want {
			t.Errorf("%q runs %q, want %q", commandLine, got, want)
		}
	}
}
