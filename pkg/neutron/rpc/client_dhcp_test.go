package rpc

import (
	"context"
	"encoding/json"
	"errors"
	"testing"

	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

// nullOrRaise answers each call with null, or raises the exception that it names.
type nullOrRaise string

func (class nullOrRaise) Call(context.Context, rpcclient.Request) (json.RawMessage, error) {
	if class == "" {
		return json.RawMessage("null"), nil
	}
	return nil, &rpcclient.RemoteError{Class: string(class)}
}

func TestARefusedClaimTellsALostRaceFromANetworkThatIsElsewhere(t *testing.T) {
	for class, elsewhere := range map[nullOrRaise]bool{"": false, "NetworkNotFound": true, "NetworkNotFound_Remote": true} {
		_, err := NewDHCPServer(class, "host1", nil).UpdateDHCPPort(t.Context(), "port", neutron.DHCPPortRequest{})
		if !errors.Is(err, neutron.ErrNotFound) || errors.Is(err, neutron.ErrNotScheduled) != elsewhere {
			t.Errorf("%q gives %v", class, err)
		}
	}
}
