# For openstack-helm's neutron chart: give this file after your own values. Build the image on the chart's neutron
# image, and write its full name in the place of IMAGE. To go back, leave the file out.
images:
  tags:
    neutron_l3: &netagent IMAGE
    neutron_dhcp: *netagent
    neutron_metadata: *netagent
network:
  # The chart's default. With it, routers go on forwarding while a pod restarts.
  share_namespaces: true
