package ovsdb

import (
	"encoding/json"
	"errors"
	"fmt"
)

// message is any JSON-RPC 1.0 message: a request has a method, a reply has none.
type message struct {
	Method string          `json:"method"`
	Params json.RawMessage `json:"params"`
	Result json.RawMessage `json:"result"`
	Error  json.RawMessage `json:"error"`
	ID     json.RawMessage `json:"id"`
}

func (m message) failure() error {
	if len(m.Error) == 0 || string(m.Error) == "null" {
		return nil
	}
	return fmt.Errorf("ovsdb-server answered %.300s", m.Error)
}

// tagged decodes the pair ["tag", value] (RFC 7047, section 5.1).
func tagged[T any](data []byte, tag string, value *T) error {
	var found string
	pair := []any{&found, value}
	if err := json.Unmarshal(data, &pair); err != nil {
		return err
	}
	if len(pair) != 2 || found != tag {
		return fmt.Errorf("%.60s is not an OVSDB %s", data, tag)
	}
	return nil
}

// optional is a column of at most one value, sent as the bare value or as a set. An empty set gives the zero value.
type optional[T any] struct{ value T }

func (o *optional[T]) UnmarshalJSON(data []byte) error {
	if len(data) == 0 || data[0] != '[' {
		return json.Unmarshal(data, &o.value)
	}
	var values []T
	if err := tagged(data, "set", &values); err != nil {
		return err
	}
	if len(values) > 1 {
		return errors.New("several values in a column that holds one")
	} else if len(values) == 1 {
		o.value = values[0]
	}
	return nil
}

// stringMap is a column such as external_ids.
type stringMap [][2]string

func (m *stringMap) UnmarshalJSON(data []byte) error { return tagged(data, "map", (*[][2]string)(m)) }

func (m stringMap) MarshalJSON() ([]byte, error) { return json.Marshal([]any{"map", [][2]string(m)}) }

func (m stringMap) get(key string) string {
	for _, pair := range m {
		if pair[0] == key {
			return pair[1]
		}
	}
	return ""
}

// row has the monitored columns of all four tables.
type row struct {
	Name         string           `json:"name"`
	Type         string           `json:"type"`
	DatapathType string           `json:"datapath_type"`
	Tag          optional[int]    `json:"tag"`
	Error        optional[string] `json:"error"`
	ExternalIDs  stringMap        `json:"external_ids"`
	AppliedEpoch int64            `json:"cur_cfg"`
}

// tableUpdate maps row UUIDs to changes. New holds every monitored column, and is nil for a deleted row.
type tableUpdate map[string]struct {
	New *row `json:"new"`
}

type update struct {
	Root      tableUpdate `json:"Open_vSwitch"`
	Bridge    tableUpdate `json:"Bridge"`
	Port      tableUpdate `json:"Port"`
	Interface tableUpdate `json:"Interface"`
}

func decodeUpdate(params []byte) (update, error) {
	var changes update
	if err := json.Unmarshal(params, &[]any{new(json.RawMessage), &changes}); err != nil {
		return update{}, fmt.Errorf("decode an OVSDB update: %w", err)
	}
	return changes, nil
}

// A bridge's list of ports is left out: the server would send all of it again with each new port.
var monitorParams = json.RawMessage(`["Open_vSwitch", null, {
	"Open_vSwitch": {"columns": ["cur_cfg"]},
	"Bridge": {"columns": ["name", "datapath_type"]},
	"Port": {"columns": ["name", "tag", "external_ids"]},
	"Interface": {"columns": ["name", "type", "error", "external_ids"]}}]`)

// operation is one step of a transaction (RFC 7047, section 5.2).
type operation map[string]any

// outcome is the server's answer to one operation.
type outcome struct {
	Error   string `json:"error"`
	Details string `json:"details"`
	Rows    []struct {
		NextEpoch int64 `json:"next_cfg"`
	} `json:"rows"`
}

// errRefused marks a transaction that the server rolled back.
var errRefused = errors.New("ovsdb-server refused the transaction")

// decodeOutcomes returns the next_cfg that the transaction selected, if it did.
func decodeOutcomes(result []byte) (epoch int64, err error) {
	var outcomes []outcome
	if err := json.Unmarshal(result, &outcomes); err != nil {
		return 0, fmt.Errorf("decode an OVSDB result: %w", err)
	}
	for _, outcome := range outcomes {
		if outcome.Error != "" {
			return 0, fmt.Errorf("%w: %s: %s", errRefused, outcome.Error, outcome.Details)
		}
		for _, row := range outcome.Rows {
			epoch = row.NextEpoch
		}
	}
	return epoch, nil
}
