policy: size
