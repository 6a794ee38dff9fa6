package ovsdb

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"
)

// edit is one caller's share of a transaction. The server sends a transaction's updates before its result, so the
// cache shows an edit by the time it is done.
type edit struct {
	operations []operation
	// awaitSwitch holds the answer back until ovs-vswitchd has acted.
	awaitSwitch bool
	done        chan error
}

var everyRow = []any{}

func where(column, function string, value any) []any { return []any{[]any{column, function, value}} }

func uuid(id string) []string { return []string{"uuid", id} }

func mutate(table string, rows []any, mutations ...[]any) operation {
	return operation{"op": "mutate", "table": table, "where": rows, "mutations": mutations}
}

// setExternalIDs leaves other keys alone. An insert never overwrites, hence the delete.
func setExternalIDs(table, id string, values stringMap) operation {
	keys := make([]string, len(values))
	for i, pair := range values {
		keys[i] = pair[0]
	}
	return mutate(table, where("_uuid", "==", uuid(id)),
		[]any{"external_ids", "delete", []any{"set", keys}}, []any{"external_ids", "insert", values})
}

func transaction(batch []*edit) []any {
	params := []any{"Open_vSwitch"}
	awaitSwitch := false
	for _, edit := range batch {
		for _, operation := range edit.operations {
			params = append(params, operation)
		}
		awaitSwitch = awaitSwitch || edit.awaitSwitch
	}
	if awaitSwitch {
		// ovs-vswitchd copies next_cfg to cur_cfg when it has caught up.
		params = append(params, mutate("Open_vSwitch", everyRow, []any{"next_cfg", "+=", 1}),
			operation{"op": "select", "table": "Open_vSwitch", "where": everyRow, "columns": []string{"next_cfg"}})
	}
	return params
}

func (c *Client) submit(ctx context.Context, awaitSwitch bool, operations ...operation) error {
	c.mu.Lock()
	down, lost := c.down, c.lost
	c.mu.Unlock()
	if down != nil {
		return down
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	limit := time.After(c.longestWait)
	request := &edit{operations: operations, awaitSwitch: awaitSwitch, done: make(chan error, 1)}
	for queue := c.edits; ; {
		select {
		case queue <- request:
			queue = nil
		case err := <-request.done:
			return err
		case <-lost:
			return fmt.Errorf("%w at %s: the connection ended", ErrUnreachable, c.options.Remote)
		case <-limit:
			return ErrSwitchSilent
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (p Port) interfaceIDs() stringMap {
	return stringMap{{idKey, p.ID}, {macKey, p.MAC}, {statusKey, "active"}}
}

var insertedRows atomic.Uint64

// Add puts a port on a bridge, on the dead VLAN, and waits until ovs-vswitchd has opened it.
func (c *Client) Add(ctx context.Context, bridge string, port Port) error {
	serial := insertedRows.Add(1)
	interfaceName, portName := fmt.Sprint("interface", serial), fmt.Sprint("port", serial)
	interfaceRow := map[string]any{"name": port.Name, "external_ids": port.interfaceIDs()}
	if port.Internal {
		interfaceRow["type"] = "internal"
	}
	err := c.submit(ctx, true,
		operation{"op": "insert", "table": "Interface", "uuid-name": interfaceName, "row": interfaceRow},
		operation{"op": "insert", "table": "Port", "uuid-name": portName, "row": map[string]any{
			"name": port.Name, "interfaces": []string{"named-uuid", interfaceName},
			"tag": DeadVLAN, "vlan_mode": "trunk", "trunks": DeadVLAN,
			"external_ids": stringMap{{ownerKey, port.Owner}},
		}},
		mutate("Bridge", where("name", "==", bridge), []any{"ports", "insert", []string{"named-uuid", portName}}))
	if err != nil {
		return err
	}
	// Rows that no bridge refers to are dropped without a word.
	if added, found := c.Port(port.Name); !found {
		return fmt.Errorf("bridge %s does not exist in Open vSwitch", bridge)
	} else if added.Fault != "" {
		return fmt.Errorf("ovs-vswitchd: %s", added.Fault)
	}
	return nil
}

// Delete removes the very rows that the port was read from, never a newer port of its name, and waits for
// ovs-vswitchd.
func (c *Client) Delete(ctx context.Context, port Port) error {
	return c.submit(ctx, true, mutate("Bridge", where("ports", "includes", uuid(port.portUUID)),
		[]any{"ports", "delete", uuid(port.portUUID)}))
}

// SetOwner notes the owner on a port that was read from the cache.
func (c *Client) SetOwner(ctx context.Context, port Port, owner string) error {
	return c.submit(ctx, false, setExternalIDs("Port", port.portUUID, stringMap{{ownerKey, owner}}))
}

// SetIdentity corrects what the L2 agent knows a port by.
func (c *Client) SetIdentity(ctx context.Context, port Port, id, mac string) error {
	port.ID, port.MAC = id, mac
	return c.submit(ctx, false, setExternalIDs("Interface", port.interfaceUUID, port.interfaceIDs()))
}

// Settle waits until ovs-vswitchd has acted on all that the database holds, which proves that it runs.
func (c *Client) Settle(ctx context.Context) error { return c.submit(ctx, true) }
