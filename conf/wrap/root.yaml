policy: root
