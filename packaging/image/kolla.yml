# For kolla-ansible: save this as /etc/kolla/globals.d/netagent.yml. Build each image with `--target kolla` on the
# stock image of the same name, and push it beside that one, with "-netagent" after its tag.
# To switch only some hosts, put these lines into their host_vars. To go back, remove them.
neutron_l3_agent_tag: "{{ neutron_tag }}-netagent"
neutron_dhcp_agent_tag: "{{ neutron_tag }}-netagent"
neutron_metadata_agent_tag: "{{ neutron_tag }}-netagent"
