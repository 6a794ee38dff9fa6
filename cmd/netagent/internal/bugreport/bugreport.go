// Package bugreport gathers what a maintainer would ask for. It takes only what it lists, and never a file of state_path, a
// configuration file, a process's memory or environment, or a packet: that is how secrets and guests' data stay out.
package bugreport

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"netagent/cmd/netagent/internal/claim"
	"netagent/cmd/netagent/internal/config"
	"netagent/internal/panics"
	"netagent/pkg/control"
	"netagent/pkg/inspect"
	"netagent/pkg/netutil/namespace"
	"netagent/pkg/netutil/spec"
	"netagent/pkg/neutron"
)

const (
	// Sample is how many routers and networks are described in full, beside those that are named.
	Sample = 10
	// workers mostly wait for the daemon and for iptables.
	workers = 8
)

// Request says what to gather.
type Request struct {
	Version string
	// Daemons is empty if none runs. Config then stands in for their account.
	Daemons control.Clients
	Config  func() (*config.Config, error)
	// Named are the routers and networks to describe in any case, and All has every one described.
	Named []neutron.ID
	All   bool
}

func document(name, text string, err error) inspect.Document {
	d := inspect.Document{Name: name, Text: text}
	if err != nil {
		d.Error = err.Error()
	}
	return d
}

func asJSON[T any](name string, value T, err error) inspect.Document {
	if err != nil {
		return document(name, "", err)
	}
	text, err := json.MarshalIndent(value, "", "  ")
	return document(name, string(text)+"\n", err)
}

type source func() []inspect.Document

func one(read func() inspect.Document) source {
	return func() []inspect.Document { return []inspect.Document{read()} }
}

func readAll(sources ...source) []inspect.Document {
	read := make([][]inspect.Document, len(sources))
	var group errgroup.Group
	group.SetLimit(workers)
	for i, from := range sources {
		group.Go(func() error {
			panics.Log("a part of the report", func() { read[i] = from() })
			return nil
		})
	}
	_ = group.Wait()
	return slices.Concat(read...)
}

// Gather goes on past whatever cannot be read: a report is needed most when something is broken.
func (r Request) Gather(ctx context.Context) []inspect.Document {
	sources := []source{one(func() inspect.Document { return describeHost(ctx, r.Version) })}
	var described []inspect.Resource
	for i, daemon := range r.Daemons {
		resources, err := daemon.Resources(ctx)
		resources = r.choose(resources)
		described = append(described, resources...)
		folder := ""
		if len(r.Daemons) > 1 {
			folder = fmt.Sprintf("daemon%d/", i+1)
		}
		sources = append(sources, func() []inspect.Document {
			documents := readAll(questionsFor(ctx, daemon, resources)...)
			if err != nil {
				documents = append(documents, document("routers and networks", "", err))
			}
			for i := range documents {
				documents[i].Name = folder + documents[i].Name
			}
			return documents
		})
	}
	if len(r.Daemons) == 0 {
		sources = append(sources, func() []inspect.Document {
			noStatus := document("status.json", "", control.ErrNoDaemon)
			loaded, err := r.Config()
			if err != nil {
				return []inspect.Document{noStatus, document("settings.json", "", err)}
			}
			return append(Account(ctx, loaded, nil), noStatus)
		})
	}
	for _, ns := range r.namespacesOf(described) {
		sources = append(sources, one(func() inspect.Document { return describeNamespace(ctx, ns) }))
	}
	return readAll(sources...)
}

// choose returns the named resources and a sample, in which those that have had trouble come first.
func (r Request) choose(resources []inspect.Resource) []inspect.Resource {
	if r.All {
		return resources
	}
	rank := func(resource inspect.Resource) int {
		return slices.Index([]bool{slices.Contains(r.Named, resource.ID), resource.State == inspect.Failing, resource.LastError != "", true}, true)
	}
	slices.SortStableFunc(resources, func(a, b inspect.Resource) int { return rank(a) - rank(b) })
	return resources[:min(len(resources), len(r.Named)+Sample)]
}

// namespacesOf returns a sample of the host's if there is no resource to go by.
func (r Request) namespacesOf(resources []inspect.Resource) []spec.Namespace {
	namespaces, _ := namespace.List()
	namespaces = slices.DeleteFunc(namespaces, func(ns spec.Namespace) bool {
		_, id, _ := strings.Cut(string(ns), "-")
		described := slices.ContainsFunc(resources, func(resource inspect.Resource) bool { return string(resource.ID) == id })
		wanted := r.All || len(resources) == 0 || described || strings.HasPrefix(string(ns), spec.FIPPrefix)
		return !wanted || !claim.Owns(config.L3, ns) && !claim.Owns(config.DHCP, ns)
	})
	if !r.All && len(resources) == 0 {
		return namespaces[:min(len(namespaces), Sample)]
	}
	return namespaces
}

func questionsFor(ctx context.Context, daemon control.Client, resources []inspect.Resource) []source {
	sources := []source{
		one(func() inspect.Document {
			status, err := daemon.Status(ctx)
			return asJSON("status.json", struct {
				control.Status
				Problems []string `json:"problems"`
			}{status, status.Problems()}, err)
		}),
		func() []inspect.Document {
			documents, err := daemon.Account(ctx)
			if err != nil {
				return []inspect.Document{document("settings.json", "", err)}
			}
			return documents
		},
		one(func() inspect.Document {
			// In this form a stack has no argument's value.
			var stacks strings.Builder
			err := daemon.Profile(ctx, "goroutine?debug=1", &stacks)
			return document("goroutines.txt", stacks.String(), err)
		}),
	}
	for _, resource := range resources {
		sources = append(sources, func() []inspect.Document {
			query := inspect.Query{Text: string(resource.ID), Kinds: []string{resource.Kind}}
			detail, showErr := daemon.Show(ctx, query)
			differences, diffErr := daemon.Diff(ctx, query)
			folder := fmt.Sprintf("%ss/%s/", resource.Kind, resource.ID)
			return []inspect.Document{asJSON(folder+"show.json", detail, showErr), asJSON(folder+"diff.json", differences, diffErr)}
		})
	}
	return sources
}

// Missing has a sentence for each document that could not be read.
func Missing(documents []inspect.Document) []string {
	missing := []string{}
	for _, d := range documents {
		if d.Error != "" {
			missing = append(missing, d.Name+": "+d.Error)
		}
	}
	return missing
}

// Write makes a tar.gz archive of one folder, and lists its files.
func Write(to io.Writer, folder string, documents []inspect.Document) (files []string, err error) {
	if missing := Missing(documents); len(missing) > 0 {
		documents = append(slices.Clip(documents), document("missing.txt", strings.Join(missing, "\n")+"\n", nil))
	}
	compressed := gzip.NewWriter(to)
	archive := tar.NewWriter(compressed)
	for _, d := range documents {
		if d.Error != "" && d.Text == "" {
			continue
		}
		files = append(files, d.Name)
		err := archive.WriteHeader(&tar.Header{Name: folder + "/" + d.Name, Mode: 0o600, Size: int64(len(d.Text)), ModTime: time.Now().Truncate(time.Second)})
		if err == nil {
			_, err = io.WriteString(archive, d.Text)
		}
		if err != nil {
			return nil, err
		}
	}
	return files, errors.Join(archive.Close(), compressed.Close())
}
