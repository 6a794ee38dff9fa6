# The shape of Kolla's agent images: the programs in a virtual environment, a start script, and a user of its own.
FROM localhost/debian
ENV PATH=/var/lib/kolla/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin
RUN groupadd --gid 42435 neutron && useradd --uid 42435 --gid neutron neutron && \
    mkdir -p /var/lib/kolla/venv/bin && cd /var/lib/kolla/venv/bin && \
    for program in l3-agent dhcp-agent metadata-agent netns-cleanup; do ln -s /bin/false neutron-$program; done && \
    printf '#!/bin/bash\nset -e\n. /etc/neutron/command\n' >kolla_start && chmod +x kolla_start
USER neutron
CMD ["kolla_start"]
