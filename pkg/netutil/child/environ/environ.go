// Package environ gives the environment of every program that netagent runs.
package environ

import "os"

// inherited is a fixed list, because the agent's own environment can hold any setting, passwords too, and systemd's
// notify socket. The XTABLES names say where the host's other users of iptables find its lock and its modules.
var inherited = []string{"PATH", "TZ", "XTABLES_LOCKFILE", "XTABLES_LIBDIR"}

// Minimal is a value for exec.Cmd.Env. It is never empty, which would mean the agent's own.
func Minimal() []string {
	variables := []string{"LC_ALL=C"}
	for _, name := range inherited {
		if value, set := os.LookupEnv(name); set {
			variables = append(variables, name+"="+value)
		}
	}
	return variables
}
