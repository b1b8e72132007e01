# A small OperatingSystemConfig that needs no network. Try it on a directory:
#   gardener-node-agent apply --file examples/osc.yaml --root /tmp/node
apiVersion: extensions.gardener.cloud/v1alpha1
kind: OperatingSystemConfig
spec:
  files:
  - path: /etc/greeter/message
    permissions: 0644
    content:
      inline:
        data: |
          Hello from the OperatingSystemConfig.
  - path: /opt/bin/greet
    permissions: 0755
    content:
      inline:
        data: |
          #!/bin/sh
          exec cat /etc/greeter/message
  - path: /etc/greeter/settings.env # With no permissions, the mode is 0600.
    content:
      inline:
        encoding: b64
        data: TEFORz1DLlVURi04Cg==
  units:
  - name: greeter.service
    content: |
      [Unit]
      Description=Greet the journal

      [Service]
      Type=oneshot
      RemainAfterExit=yes
      ExecStart=/opt/bin/greet

      [Install]
      WantedBy=multi-user.target
    dropIns:
    - name: 10-settings.conf
      content: |
        [Service]
        EnvironmentFile=/etc/greeter/settings.env
    filePaths: # A change to one of these restarts the unit.
    - /etc/greeter/message
    - /etc/greeter/settings.env
    - /opt/bin/greet
  criConfig:
    name: containerd
    cgroupDriver: systemd
    containerd:
      sandboxImage: registry.example.com/pause:3.10
      registries:
      - upstream: registry.example.com
        server: https://registry.example.com
        hosts:
        - url: https://mirror.example.com
