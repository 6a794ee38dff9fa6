package control

import (
	"context"
	"fmt"
	"net/http"
	"net/url"

	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

// QueryValues is a query as the routes take it.
func QueryValues(query inspect.Query) url.Values {
	return url.Values{"id": {query.Text}, "kind": query.Kinds, "project": {query.Project}, "network": {query.Network}}
}

// QueryOf is the inverse of QueryValues.
func QueryOf(r *http.Request) inspect.Query {
	values := r.URL.Query()
	return inspect.Query{Text: values.Get("id"), Kinds: values["kind"], Project: values.Get("project"), Network: values.Get("network")}
}

// Resolve asks which router, network or port a query means. The error may match inspect.ErrNotFound or inspect.ErrAmbiguous.
func (c Client) Resolve(ctx context.Context, query inspect.Query) (inspect.Target, error) {
	return call[inspect.Target](ctx, c, http.MethodGet, "/resolve?"+QueryValues(query).Encode())
}

// resolveResource returns the router or network that a query means, and for a port its network.
func resolveResource(ctx context.Context, daemon Daemon, query inspect.Query) (resource neutron.ID, _ inspect.Target, _ error) {
	target, err := daemon.Resolve(ctx, query)
	if target.Kind == inspect.KindPort {
		return target.NetworkID, target, err
	}
	return target.ID, target, err
}

// show joins the roles' accounts, since central and distributed DHCP may both serve one network.
func show(ctx context.Context, daemon Daemon, query inspect.Query) (whole inspect.Detail, _ error) {
	id, target, err := resolveResource(ctx, daemon, query)
	if err != nil {
		return whole, err
	}
	for _, role := range daemon.Roles() {
		if detail, found := role.Show(ctx, id); found && whole.ID == "" {
			whole = detail
		} else if found {
			whole.Interfaces = append(whole.Interfaces, detail.Interfaces...)
		}
	}
	if whole.ID == "" {
		return whole, fmt.Errorf("the DHCP service of %s is %w; show its router", daemon.Label(id).Call(inspect.KindNetwork, id), inspect.ErrNotFound)
	}
	whole.Label = daemon.Label(id)
	for i := range whole.Subnets {
		whole.Subnets[i].NetworkName = daemon.Label(whole.Subnets[i].NetworkID).Name
	}
	if target.Kind == inspect.KindPort {
		whole.Ports = []inspect.Target{target}
	}
	return whole, nil
}

// diff compares all, or with a query's text one router or network.
func diff(ctx context.Context, daemon Daemon, query inspect.Query) ([]inspect.Difference, error) {
	var only []neutron.ID
	if query.Text != "" {
		id, _, err := resolveResource(ctx, daemon, query)
		if err != nil {
			return nil, err
		}
		only = append(only, id)
	}
	var found []inspect.Difference
	for _, role := range daemon.Roles() {
		found = append(found, role.Diff(ctx, only...)...)
	}
	for i := range found {
		found[i].Label = daemon.Label(found[i].ID)
	}
	differences := []inspect.Difference{}
	// Without this, a host that has never heard from the server would seem to be as the server wants.
	for _, reason := range daemon.Status().Unready() {
		differences = append(differences, inspect.Difference{Kind: "sync", Change: "this comparison may be out of date: " + reason})
	}
	return append(differences, found...), nil
}
