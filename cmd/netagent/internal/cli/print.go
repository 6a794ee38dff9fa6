package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/spf13/cobra"

	"netagent/cmd/netagent/internal/preflight"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

type output struct {
	io.Writer
	json bool
}

func (f *flags) output(command *cobra.Command) output { return output{command.OutOrStdout(), f.json} }

// show prints a result in the chosen form, and returns the verdict unless the printing fails.
func show[T any](out output, result T, asTables func(*page, T), verdict error) error {
	if out.json {
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		return cmp.Or(encoder.Encode(result), verdict)
	}
	p := &page{writer: tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
	asTables(p, result)
	return cmp.Or(p.writer.Flush(), verdict)
}

// page is a run of aligned tables.
type page struct {
	writer *tabwriter.Writer
	used   bool
}

func (p *page) row(cells ...string) {
	for i, cell := range cells {
		cells[i] = cmp.Or(printable(cell), "-")
	}
	fmt.Fprintln(p.writer, strings.Join(cells, "\t"))
	p.used = true
}

// printable keeps a cell on its line, and a tenant's text from steering the operator's terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, strings.ReplaceAll(text, "\n", "; "))
}

// table prints nothing if there are no rows.
func table[T any](p *page, rows []T, heading []string, cells func(T) []string) {
	if len(rows) == 0 {
		return
	}
	if p.used {
		fmt.Fprintln(p.writer)
	}
	p.row(heading...)
	for _, row := range rows {
		p.row(cells(row)...)
	}
}

func ago(at time.Time) string {
	if at.IsZero() {
		return ""
	}
	return time.Since(at).Round(time.Second).String() + " ago"
}

func lastError(resource inspect.Resource) string {
	if resource.LastError == "" {
		return ""
	}
	return fmt.Sprintf("%s (%s)", resource.LastError, ago(resource.LastErrorAt))
}

func describeSync(sync inspect.Sync) string {
	switch {
	case sync.Running:
		return fmt.Sprintf("running, %d of %d", sync.Done, sync.Total)
	case sync.Error != "":
		return "failing"
	case !sync.Ready:
		return "waiting"
	}
	return strings.TrimSpace("done " + ago(sync.Finished))
}

func printStatus(p *page, status statusResult) {
	p.row("netagent", fmt.Sprintf("%s on %s, process %d, started %s", status.Version, status.Host, status.PID, ago(status.StartedAt)))
	if guests := status.GuestServices; guests.PID != 0 {
		p.row("guests", fmt.Sprintf("served by process %d, replaced %d time(s)", guests.PID, guests.Restarts))
	}
	switch broker, topology := status.Broker, status.Topology; {
	case topology != nil:
		p.row("topology", topology.File+", loaded "+ago(topology.LoadedAt))
	case broker != nil && broker.Connected:
		p.row("broker", strings.TrimSpace("connected to "+broker.Address+" "+ago(broker.Since)))
	default:
		p.row("broker", "not connected")
	}
	if drain := drainOf(status.Status); drain != nil {
		p.row("drained", describeDrain(*drain))
		defer printStaying(p, *drain)
	}
	var resources []inspect.Resource
	var overloads []inspect.Overload
	var faulty []inspect.Service
	table(p, status.Roles, []string{"ROLE", "SYNC", "QUEUED", "LAG", "REPAIRS"}, func(role inspect.RoleStatus) []string {
		resources = append(resources, role.Resources...)
		overloads = append(overloads, role.Overloads...)
		faulty = append(faulty, slices.DeleteFunc(slices.Clone(role.Services), func(s inspect.Service) bool { return s.Fault == "" })...)
		return []string{
			role.Role, describeSync(role.Sync), strconv.Itoa(role.QueueDepth),
			fmt.Sprintf("%.1fs", role.LagSeconds), strconv.FormatUint(role.Repairs, 10),
		}
	})
	names := map[neutron.ID]string{}
	table(p, resources, []string{"KIND", "ID", "STATE", "HA", "APPLIED", "PROJECT", "NAME", "LAST ERROR"}, func(r inspect.Resource) []string {
		names[r.ID] = shortName(r.Name)
		return []string{r.Kind, string(r.ID), string(r.State), r.HAState, ago(r.AppliedAt), shortProject(r.ProjectID), names[r.ID], lastError(r)}
	})
	table(p, faulty, []string{"SERVICE", "ID", "ROUTER", "STATUS", "FAULT"}, func(s inspect.Service) []string {
		return []string{s.Kind, string(s.ID), string(s.RouterID), s.Status, s.Fault}
	})
	overloads = append(overloads, status.MetadataOverloads...)
	table(p, overloads, []string{"OVERLOADED", "KIND", "ID", "BUSIEST GUEST", "TIMES", "LAST", "NAME"}, func(o inspect.Overload) []string {
		guest, _ := o.Guest.MarshalText()
		return []string{o.Service, o.Kind, string(o.ID), string(guest), strconv.FormatUint(o.Count, 10), ago(o.LastAt), names[o.ID]}
	})
	printHealth(p, status.Health)
	table(p, status.Problems, []string{"PROBLEMS"}, func(problem string) []string { return []string{problem} })
}

func printDetail(p *page, detail inspect.Detail) {
	p.row(detail.Kind, string(detail.ID))
	p.row("name", detail.Name)
	p.row("project", detail.ProjectID)
	p.row("state", string(detail.State))
	if detail.HAState != "" {
		p.row("HA state", detail.HAState)
	}
	p.row("applied", ago(detail.AppliedAt))
	p.row("last error", lastError(detail.Resource))
	printGateway(p, detail)
	table(p, detail.Interfaces, []string{"NAMESPACE", "INTERFACE", "MAC", "MTU", "ADDRESSES"}, func(i inspect.Interface) []string {
		mac := ""
		if i.MAC != [6]byte{} {
			mac = i.MAC.String()
		}
		return []string{i.Namespace, i.Name, mac, strconv.Itoa(i.MTU), strings.Trim(fmt.Sprint(i.Addresses), "[]")}
	})
	printLayout(p, detail)
	table(p, detail.FloatingIPs, []string{"FLOATING IP", "FIXED IP", "STATUS", "ID"}, func(ip inspect.FloatingIP) []string {
		fixed, _ := ip.FixedAddress.MarshalText()
		return []string{ip.Address.String(), string(fixed), string(ip.Status), string(ip.ID)}
	})
	table(p, detail.Services, []string{"SERVICE", "ID", "NAME", "STATUS", "DETAIL"}, func(s inspect.Service) []string {
		return []string{s.Kind, string(s.ID), s.Name, s.Status, cmp.Or(s.Fault, s.Summary)}
	})
	table(p, detail.Changes, []string{"WHEN", "RECENT CHANGE"}, func(event inspect.Event) []string {
		if event.Repair {
			return []string{ago(event.At), "repair: " + event.Change}
		}
		return []string{ago(event.At), event.Change}
	})
}

func printDifferences(p *page, differences []inspect.Difference) {
	if len(differences) == 0 {
		p.row("No differences.")
	}
	table(p, differences, []string{"KIND", "ID", "NAMESPACE", "NAME", "CHANGE NEEDED"}, func(d inspect.Difference) []string {
		return []string{d.Kind, string(d.ID), d.Namespace, shortName(d.Name), d.Change}
	})
}

func printResults(p *page, results []preflight.Result) {
	table(p, results, []string{"RESULT", "KIND", "SUBJECT", "DETAIL"}, func(result preflight.Result) []string {
		return []string{string(result.Verdict), result.Kind, result.Subject, result.Detail}
	})
}

func printCleanup(p *page, result cleanupResult) {
	heading := "REMOVED"
	if result.DryRun {
		heading = "WOULD REMOVE"
	}
	if len(result.Removed) == 0 {
		p.row("Nothing to remove.")
	}
	table(p, result.Removed, []string{heading}, func(item string) []string { return []string{item} })
}
