# A stand-in for kind's node image. The context has the files of kind's base image,
# Kubernetes' programs, and the images of the control plane. It has no CNI plugin,
# so the tests show that Plait brings all that a node needs. It is a release older than
# Plait's image, so they also show that Plait's tables do no harm to an older nft.
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
FROM $BASE_IMAGE
ARG PACKAGES="systemd containerd runc conntrack iptables nftables iproute2 ethtool kmod ca-certificates curl jq procps"
RUN DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $PACKAGES
COPY . /
RUN chmod 755 /usr/local/bin/* /kind/bin/* \
    && rm -f /etc/systemd/system/*.wants/* /lib/systemd/system/sysinit.target.wants/systemd-tmpfiles-setup.service \
    && for target in multi-user local-fs basic; do rm -f /lib/systemd/system/$target.target.wants/*; done \
    && echo ReadKMsg=no >>/etc/systemd/journald.conf \
    && ln -sf /lib/systemd/systemd /sbin/init && ln -s /usr/bin/containerd /usr/local/bin/containerd \
    && systemctl enable kubelet containerd undo-mount-hacks && systemctl mask systemd-binfmt \
    && mkdir -p /etc/kubernetes/manifests /etc/systemd/system/containerd.service.d \
    && ctr oci spec | jq 'del(.process.rlimits)' >/etc/containerd/cri-base.json \
    && sed -i 's/restrict_oom_score_adj = false/restrict_oom_score_adj = true/; s/SystemdCgroup = true/SystemdCgroup = false/' /etc/containerd/config.toml \
    && printf '%s\n' '[Service]' 'TimeoutStartSec=300' \
       'ExecStartPost=/usr/bin/ctr -n k8s.io images import /kind/images/all-nodes.tar' \
       'ExecStartPost=/bin/sh -c "case %H in *control-plane) ctr -n k8s.io images import /kind/images/control-plane.tar;; esac"' \
       >/etc/systemd/system/containerd.service.d/images.conf
ENV container=docker PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
STOPSIGNAL SIGRTMIN+3
ENTRYPOINT ["/usr/local/bin/node-entrypoint", "/usr/local/bin/entrypoint", "/sbin/init"]
