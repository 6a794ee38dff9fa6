package cli

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/daemon"
)

func releaseCommand(f *flags) *cobra.Command {
	var iptables string
	backEnds := []string{"legacy", "nft"}
	command := &cobra.Command{
		Use:   "release",
		Short: "Ready the host for the stock agents, while the daemon is stopped",
		Long: "Frees the ports of DHCP, DNS and metadata, and ends router advertisements and conntrackd. Turns rate limits\n" +
			"into the stock agent's, and moves the firewall to its iptables back end. Forwarding goes on. It does so for\n" +
			"every role unless you give --role, and refuses while the daemon runs. The stock agents' units run it.\n" +
			"In a container other than the daemon's, give --state-path.",
		Args: cobra.NoArgs,
		RunE: action(func(command *cobra.Command, _ []string) (err error) {
			roles := config.Roles
			if command.Flags().Changed("role") {
				roles, err = config.ParseRoles(f.roles)
			}
			if iptables != "" && !slices.Contains(backEnds, iptables) {
				err = fmt.Errorf("--iptables is legacy or nft, and not %q", iptables)
			}
			if err != nil {
				return exit{exitUsage, err}
			}
			released, err := daemon.Release(command.Context(), daemon.ReleaseOptions{Roles: roles, Iptables: iptables, StatePath: f.statePath})
			return show(f.output(command), released, func(p *page, released daemon.Released) {
				if released.Processes > 0 {
					p.row("Guests are no longer served, and the ports are free.")
				} else if err == nil {
					p.row("No process was serving guests.")
				}
				for _, role := range released.Unrecorded {
					p.row(fmt.Sprintf("/run shows no netagent with the %s role, so its namespaces are left alone. If one ran in a container, give --state-path.", role))
				}
				table(p, released.Changes, []string{"NAMESPACE", "CHANGE"}, func(c daemon.ReleasedChange) []string {
					return []string{string(c.Namespace), c.Change.String()}
				})
			}, err)
		}),
	}
	command.Flags().StringVar(&iptables, "iptables", "", "the stock agents' iptables `back end`, legacy or nft (default: the one on the PATH)")
	_ = command.RegisterFlagCompletionFunc("iptables", cobra.FixedCompletions(backEnds, cobra.ShellCompDirectiveNoFileComp))
	return command
}
