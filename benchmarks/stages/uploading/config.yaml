limits: {body: 2GB}
