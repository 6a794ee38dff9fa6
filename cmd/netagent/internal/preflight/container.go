package preflight

import (
	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/container"
	"netagent/cmd/netagent/internal/process"
	"netagent/pkg/netutil/child"
)

func failedIf(severe bool) Verdict {
	if severe {
		return Failed
	}
	return Warned
}

func checkCapabilities() (results []Result) {
	for _, capability := range process.MissingCapabilities() {
		results = append(results, Result{failedIf(capability.Essential), "kernel", capability.Name, "is missing, and needed for " + capability.Purpose})
	}
	return results
}

func checkContainer(loaded *config.Config) (results []Result) {
	if !container.Inside() {
		return nil
	}
	for _, fault := range container.Faults(loaded) {
		results = append(results, Result{failedIf(fault.Severe), "container", fault.Subject, fault.Text})
	}
	if len(results) == 0 {
		results = append(results, Result{Passed, "container", "mounts", "are as these roles need them"})
	}
	if child.InOwnPIDNamespace() && len(loaded.NamespaceRoles()) > 0 {
		results = append(results, Result{Noted, "container", "PID namespace",
			"is the container's own: DHCP, DNS, metadata and keepalived end with it, and processes outside it cannot be taken over"})
	}
	return results
}

func checkLogConfig(path string) (results []Result) {
	logConfig, err := process.ReadLogConfig(path)
	results = append(results, outcome("file", path, "log_config_append", err).optional())
	if err == nil {
		for _, part := range logConfig.Unhonoured {
			results = append(results, Result{Warned, "file", path, part})
		}
	}
	return results
}
