package netutil_test

import (
	"errors"
	"testing"

	"netagent/internal/nettest"
	. "netagent/pkg/netutil"
	"netagent/pkg/netutil/spec"
)

func TestOnlyTheKernelsAnswerCountsAsNotForwarded(t *testing.T) {
	packet := Arrival{Device: "lo", Source: ip("192.0.2.1"), Destination: ip("198.51.100.1")}
	for ns, want := range map[spec.Namespace]bool{spec.Namespace(nettest.NewPlace(t)): true, "missing": false} {
		_, _, err := KernelRoute(ns, packet)
		if _, refused := errors.AsType[NotForwardedError](err); err == nil || refused != want {
			t.Errorf("%s gives %v", ns, err)
		}
	}
}
