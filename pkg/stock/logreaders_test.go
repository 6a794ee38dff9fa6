package stock

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/netutil/spec"
)

func TestOnlyTheLogReadersOfTheRouterEnd(t *testing.T) {
	ours, other := nettest.NewPlace(t), nettest.NewPlace(t)
	// start returns whether a process still runs that has the command line of one of privsep's helpers.
	start := func(place nettest.Place, context string) func() bool {
		pid := place.Start(t, "exec bash -c 'exec -a \"privsep-helper --privsep_context %s\" sleep 600'", context).Process.Pid
		runs := func() bool {
			commandLine, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
			return strings.HasPrefix(string(commandLine), "privsep-helper")
		}
		nettest.Eventually(t, "the process runs", runs)
		return runs
	}
	const fwaas = "neutron_fwaas.privileged.default"
	first, second := start(ours, fwaas), start(ours, fwaas)
	bystanders := []func() bool{start(other, fwaas), start("", fwaas), start(ours, "neutron.privileged.default")}

	var readers LogReaders
	if changes, err := readers.End("absent"); len(changes) != 0 || err != nil {
		t.Errorf("in a namespace that does not exist: %v, %v", changes, err)
	}
	if changes, err := readers.End(spec.Namespace(ours)); len(changes) != 2 || err != nil {
		t.Errorf("the changes are %v, with the error %v", changes, err)
	}
	nettest.Eventually(t, "both readers end", func() bool { return !first() && !second() })
	for i, runs := range bystanders {
		if !runs() {
			t.Errorf("bystander %d has ended", i)
		}
	}
}
