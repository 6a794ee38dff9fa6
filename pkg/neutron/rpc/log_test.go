package rpc

import (
	"context"
	"encoding/json"
	"slices"
	"testing"

	"netagent/pkg/neutron"
	"netagent/pkg/rpcclient"
)

var logOfAGroup = json.RawMessage(`{"versioned_object.name": "Log", "versioned_object.version": "1.0", "versioned_object.data": {
	"id": ` + quote(idA) + `, "project_id": "p", "name": null, "resource_type": "firewall_group", "resource_id": ` + quote(idB) + `,
	"target_id": null, "event": "DROP", "enabled": true}}`)

// answerWith answers each call alike.
type answerWith json.RawMessage

func (a answerWith) Call(context.Context, rpcclient.Request) (json.RawMessage, error) {
	return json.RawMessage(a), nil
}

func editLog(field, value string) json.RawMessage {
	object := parse[map[string]json.RawMessage](logOfAGroup)
	object["versioned_object.data"] = edit(object["versioned_object.data"], field, value)
	return must(json.Marshal(object))
}

func TestABadFirewallLogCostsNoOther(t *testing.T) {
	answer := list(editLog("event", `"SOME"`), editLog("id", "null"), editLog("target_id", `"eth0"`), logOfAGroup)
	got, err := NewL3Server(answerWith(answer), "host1", nil).FirewallLogs(t.Context())
	want := []neutron.FirewallLog{{ID: idA, ProjectID: "p", Event: neutron.LogDrop, GroupID: idB}}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %+v, with the error %v", got, err)
	}
	if _, err := NewL3Server(answerWith("null"), "host1", nil).FirewallLogs(t.Context()); err == nil {
		t.Error("null passes for no logs")
	}
}

func TestOnlyAFirewallsLogIsNews(t *testing.T) {
	translate := firewallLogSubscription().translate
	if notice, err := translate(logOfAGroup, true); notice != (neutron.FirewallLogsChanged{}) || err != nil {
		t.Errorf("a firewall's log gives %v, %v", notice, err)
	}
	if notice, err := translate(editLog("resource_type", `"security_group"`), false); notice != nil || err != nil {
		t.Errorf("a security group's log gives %v, %v", notice, err)
	}
}
